"""Racy: the two windows share one element of the arena, and unordered puts write it through both."""

import numpy as np


async def main(xpu):
    arena = np.zeros(16, np.int64)
    header = await xpu.window(arena[:5])
    body = await xpu.window(arena[4:])
    if xpu.rank == 1:
        await header.put(0, 0, np.full(5, 1))  # racy
    elif xpu.rank == 3:
        await body.put(0, 0, np.full(12, 3))  # racy
    await xpu.barrier()
    return arena.tolist()
