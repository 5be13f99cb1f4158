"""Racy: the leader publishes new parameters without knowing that the members have read the old ones."""

import numpy as np


async def main(xpu):
    params = np.ones(16, np.float32)
    win = await xpu.group_window(params)
    loss = float(np.linalg.norm(params))  # racy
    if xpu.rank == 0:
        await xpu.compute("30us")
        await win.push_all(0, np.full(16, 0.5, np.float32))  # racy
    await xpu.barrier()
    return loss
