"""Racy: the put that timed out stays in flight, and the retry writes the same elements."""

import asyncio

import numpy as np


async def main(xpu):
    win = await xpu.window(np.zeros(32768, np.float32))
    if xpu.rank == 0:
        try:
            await asyncio.wait_for(win.put(1, 0, np.ones(32768, np.float32)), 1e-8)  # racy
        except TimeoutError:
            await win.put(1, 0, np.full(32768, 2, np.float32))  # racy
        await win.flush()
    await xpu.barrier()
