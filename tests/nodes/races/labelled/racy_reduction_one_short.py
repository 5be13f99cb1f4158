"""Racy: the root signals itself too, so waiting for size - 1 signals leaves a contribution out."""

import numpy as np


async def main(xpu):
    parts = np.zeros((xpu.size, 12))
    win, count = await xpu.window(parts), await xpu.window(np.zeros(1, np.int64))
    await win.put(0, 12 * xpu.rank, np.full(12, xpu.rank), signal=(count, 0, 1))  # racy
    total = np.zeros(12)
    if xpu.rank == 0:
        await count.wait_until(0, ">=", xpu.size - 1)
        np.sum(parts, axis=0, out=total)  # racy
    return total
