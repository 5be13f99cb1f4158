"""Each notice names a chunk whose put has returned, and the receiver reads only that chunk."""

import asyncio

import numpy as np


async def main(xpu):
    chunks = np.zeros((4, 3, 512), np.float32)
    win = await xpu.window(chunks)

    async def upload(index):
        await win.put(0, (xpu.rank * 3 + index) * 512, np.full(512, xpu.rank + index))
        return index

    if xpu.rank:
        for finished in asyncio.as_completed([asyncio.create_task(upload(index)) for index in range(3)]):
            await xpu.send(0, np.array([await finished]))
        return
    for _ in range(9):
        peer, (index,) = await xpu.recv_any()
        np.testing.assert_array_equal(chunks[peer, index], peer + index)
