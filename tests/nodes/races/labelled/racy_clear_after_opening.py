"""Racy: the owner initialises its histogram after opening it, while the peers already add to it."""

import numpy as np


class Histogram:
    async def open(self, xpu, bins):
        self.counts = np.ones(bins, np.int64)
        self.win = await xpu.window(self.counts)
        np.copyto(self.counts, 0)  # racy

    async def add(self, value):
        owner, index = divmod(value, len(self.counts))
        await self.win.fetch_add(owner, index, 1)  # racy


async def main(xpu):
    histogram = Histogram()
    await histogram.open(xpu, 4)
    for value in range(xpu.rank, 16, 5):
        await histogram.add(value)
    await xpu.barrier()
    return histogram.counts
