"""Clean: every update of the balance completes while its rank holds the lock."""

import contextlib

import numpy as np


@contextlib.asynccontextmanager
async def locked(xpu, lock):
    while await lock.compare_swap(0, 0, 0, xpu.rank + 1) != 0:
        await xpu.compute("1us")
    try:
        yield
    finally:
        await lock.store(0, 0, 0)


async def main(xpu):
    lock = await xpu.window(np.zeros(1, np.int64))
    balance = await xpu.window(np.zeros(2, np.int64))
    for _ in range(2):
        async with locked(xpu, lock):
            old = await balance.get(2, 0, 2)
            await balance.put(2, 0, old + np.array([1, xpu.rank]))
    await lock.flush()
    await xpu.barrier()
    assert (await balance.get(2, 0, 2)).tolist() == [8, 12]
