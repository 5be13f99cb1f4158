"""Signals of 1, 2 and 4 make each threshold unreachable without the one sender whose row is read next."""

import numpy as np


async def main(xpu):
    rows = np.zeros((3, 4), np.int64)
    win, mask = await xpu.window(rows), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank:
        row = xpu.rank - 1
        await win.put(0, row * 4, np.full(4, xpu.rank), signal=(mask, 0, 1 << row))
        return
    for row, threshold in ((2, 4), (1, 6), (0, 7)):
        await mask.wait_until(0, ">=", threshold)
        assert sum(rows[row]) == 4 * (row + 1)
