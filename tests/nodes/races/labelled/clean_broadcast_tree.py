"""Clean: a node forwards its buffer only after its parent's signal."""

import asyncio

import numpy as np


def children(rank, size):
    return [child for child in (2 * rank + 1, 2 * rank + 2) if child < size]


async def main(xpu):
    weights = np.zeros(128, np.float32)
    win, have = await xpu.window(weights), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        np.copyto(weights, np.arange(128, dtype=np.float32))
    else:
        await have.wait_until(0, ">=", 1)
    await asyncio.gather(*(win.put(c, 0, weights, signal=(have, 0, 1)) for c in children(xpu.rank, xpu.size)))
    assert weights.astype(int).tolist() == list(range(128))
