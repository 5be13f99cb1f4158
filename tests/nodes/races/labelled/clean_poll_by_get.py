"""Clean: the readers' one-element get decides a break, and they pull only after it shows the flag."""

import asyncio

import numpy as np


async def main(xpu):
    checkpoint = np.zeros(40, np.float32)
    win, published = await xpu.window(checkpoint), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await xpu.compute("8us")
        checkpoint[...] = 2.5
        await published.store(0, 0, 1)
        await published.flush()
        return
    while True:
        seen = await published.get(0, 0, 1)
        if seen[0] == 1:
            break
        await asyncio.sleep(2e-6)
    parts = await win.pull(0, [(0, 10), (30, 10)])
    assert all(part.sum() == 25 for part in parts)
