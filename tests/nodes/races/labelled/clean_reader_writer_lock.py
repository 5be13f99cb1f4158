"""Readers and writers enter and leave by atomics on one word, and each atomic sees all those before it."""

import asyncio
import contextlib

import numpy as np

WRITER = -1000


@contextlib.asynccontextmanager
async def locked(xpu, lock, write):
    if write:
        while await lock.compare_swap(0, 0, 0, WRITER) != 0:
            await asyncio.sleep(xpu.rng.uniform(1e-6, 2e-5))
    else:
        while await lock.fetch_add(0, 0, 1) < 0:
            await lock.fetch_add(0, 0, -1)
            await asyncio.sleep(xpu.rng.uniform(1e-6, 2e-5))
    yield
    await lock.fetch_add(0, 0, -WRITER if write else -1)


async def main(xpu):
    lock, table = await xpu.window(np.zeros(1, np.int64)), await xpu.window(np.zeros(8, np.int64))
    for turn in range(4):
        write = turn == xpu.rank
        async with locked(xpu, lock, write):
            entry = await table.get(2, 0, 8)
            assert len(set(entry)) == 1
            if write:
                await table.put(2, 0, entry + 1)
    await xpu.barrier()
    assert await table.load(2, 7) == 4
