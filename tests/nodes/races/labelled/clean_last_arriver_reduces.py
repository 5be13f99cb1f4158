"""Clean: the rank whose fetch_add sees all the other arrivals comes after all their completed puts."""

import numpy as np


async def main(xpu):
    partials = await xpu.window(np.zeros(xpu.size * 3))
    arrivals = await xpu.window(np.zeros(1, np.int64))
    await xpu.compute(f"{xpu.rng.integers(1, 6)}us")
    await partials.put(1, 3 * xpu.rank, np.full(3, xpu.rank + 1))
    if await arrivals.fetch_add(2, 0, 1) == xpu.size - 1:
        everything = await partials.get(1, 0, 3 * xpu.size)
        assert everything.reshape(-1, 3).sum(axis=0).tolist() == [10] * 3
