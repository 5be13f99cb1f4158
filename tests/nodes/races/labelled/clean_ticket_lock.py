"""Clean: each holder polls until its ticket is served, and its posted store lands before its release."""

import asyncio

import numpy as np

NEXT, SERVING, TOTAL = range(3)


async def main(xpu):
    state = np.zeros(3, np.int64)
    win = await xpu.window(state)
    ticket = await win.fetch_add(0, NEXT, 1)
    while await win.load(0, SERVING) != ticket:
        await asyncio.sleep(1e-6)
    total = await win.load(0, TOTAL)
    await win.store(0, TOTAL, total + 10)
    await win.fetch_add(0, SERVING, 1)
    await xpu.barrier()
    if xpu.rank == 0:
        assert state.tolist() == [4, 4, 40]
