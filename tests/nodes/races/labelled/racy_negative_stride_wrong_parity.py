"""Stepping back by two from the end of an even-length array writes the odd slots, which belong to the
peer."""

import numpy as np


async def main(xpu):
    slots = np.zeros(12, np.int64)
    win = await xpu.window(slots)
    if xpu.rank == 0:
        mine = np.flip(slots)[::2]
        np.cumsum(np.ones(6, np.int64), out=mine)  # racy
    elif xpu.rank == 1:
        for index in range(1, 12, 2):
            await win.store(0, index, -index)  # racy
        await win.flush()
    await xpu.barrier()
