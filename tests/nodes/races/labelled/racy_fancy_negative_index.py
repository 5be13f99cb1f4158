"""Racy: the padding index -1 selects the last row, which a peer reads meanwhile."""

import numpy as np


async def main(xpu):
    table = np.zeros((10, 4), np.float32)
    win = await xpu.window(table)
    row = None
    if xpu.rank == 0:
        ids = [2, 5, -1]
        table[ids] = np.ones((3, 4))  # racy
    elif xpu.rank == 2:
        (row,) = await win.pull(0, [(36, 4)])  # racy
    await xpu.barrier()
    return row
