"""The allreduce starts only when its task first runs, which is after the write that follows create_task."""

import asyncio

import numpy as np


async def main(xpu):
    shared = np.zeros((2, 8))
    win = await xpu.window(shared)
    right = (xpu.rank + 1) % xpu.size
    async with asyncio.TaskGroup() as group:
        loss = group.create_task(xpu.allreduce(np.ones(256)))
        shared[0] = xpu.rank
        await xpu.compute("10ns")
        xpu.rng.random(out=shared[1])
    assert loss.result()[0] == 4
    np.testing.assert_array_equal(await win.get(right, 0, 8), right)
