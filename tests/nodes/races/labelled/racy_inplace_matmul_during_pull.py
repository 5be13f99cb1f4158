"""The reader joins the barrier before it awaits its pull, so the owner's @= overlaps the pull."""

import numpy as np


async def main(xpu):
    model = {"basis": np.eye(4)}
    win = await xpu.window(model["basis"])
    pending = []
    if xpu.rank == 2:
        pending.append(win.pull(0, [(0, 4), (8, 4)]))  # racy
    await xpu.barrier()
    if xpu.rank == 0:
        model["basis"] @= np.roll(np.eye(4), 1, axis=0)  # racy
    return [await handle for handle in pending]
