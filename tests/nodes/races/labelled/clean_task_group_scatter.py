"""Clean: concurrent tasks write disjoint slices, and a collective follows the end of them all."""

import asyncio

import numpy as np


async def main(xpu):
    table = np.zeros((xpu.size, 6), np.int16)
    win = await xpu.window(table)

    async def deliver(peer):
        await asyncio.sleep(xpu.rng.uniform(0, 5e-6))
        await win.put(peer, 6 * xpu.rank, np.full(6, xpu.rank + peer))

    async with asyncio.TaskGroup() as tasks:
        for peer in range(xpu.size):
            tasks.create_task(deliver(peer))
    await xpu.allreduce(np.ones(1))
    assert [int(row.max()) for row in table] == [xpu.rank + source for source in range(xpu.size)]
