"""Racy: the put crosses between the stages, and the barrier holds only the ranks of one stage."""

import numpy as np


async def main(xpu):
    hidden = np.zeros(20, np.float32)
    win = await xpu.window(hidden)
    stage = await xpu.split("first" if xpu.rank < 2 else "second")
    if xpu.rank < 2:
        await win.put(xpu.rank + 2, 0, xpu.rng.normal(size=20))  # racy
    await stage.barrier()
    if xpu.rank >= 2:
        return np.where(np.arange(20) % 2, hidden, 0)  # racy
    return None
