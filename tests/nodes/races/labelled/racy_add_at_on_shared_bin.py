"""The owner's np.add.at is no atomic, and it hits the overflow bin that the peers fetch_add to."""

import numpy as np


async def main(xpu):
    bins = np.zeros(8, np.int64)
    win = await xpu.window(bins)
    if xpu.rank == 0:
        samples = np.array([3, 14, 15, 92, 6])
        np.add.at(bins, np.minimum(samples // 10, 7), 1)  # racy
    else:
        await win.fetch_add(0, 7, xpu.rank)  # racy
    await xpu.barrier()
