"""Clean: the wait for the push may time out, but a flush completes it before the notice goes."""

import asyncio

import numpy as np


async def main(xpu):
    shard = np.zeros(16384, np.float32)
    win = await xpu.window(shard)
    if xpu.rank == 0:
        handle = win.push(1, [(0, np.ones(16384, np.float32))])
        try:
            async with asyncio.timeout(1e-7):
                await handle
        except TimeoutError:
            await win.flush()
        await xpu.send(1, np.zeros(1))
    elif xpu.rank == 1:
        await xpu.recv(0)
        assert np.count_nonzero(shard) == shard.size
