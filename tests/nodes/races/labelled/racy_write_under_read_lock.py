"""Every rank holds the lock as a reader at once, and one of them refreshes the entry that the others read."""

import contextlib

import numpy as np


@contextlib.asynccontextmanager
async def reading(xpu, lock):
    while await lock.fetch_add(0, 0, 1) < 0:
        await lock.fetch_add(0, 0, -1)
        await xpu.compute("1us")
    yield
    await lock.fetch_add(0, 0, -1)


async def main(xpu):
    lock, cache = await xpu.window(np.zeros(1, np.int64)), await xpu.window(np.zeros(8))
    async with reading(xpu, lock):
        await xpu.barrier()
        entry = await cache.get(3, 0, 4)  # racy
        if xpu.rank == 2:
            await cache.put(3, 0, entry + 1)  # racy
        await xpu.barrier()
