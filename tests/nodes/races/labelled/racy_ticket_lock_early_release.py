"""Racy: the holder serves the next ticket before it writes the record back."""

import asyncio

import numpy as np


class TicketLock:
    def __init__(self, win):
        self.win = win

    async def __aenter__(self):
        ticket = await self.win.fetch_add(0, 0, 1)
        while await self.win.fetch_add(0, 1, 0) != ticket:
            await asyncio.sleep(1e-6)

    async def __aexit__(self, *error):
        await self.win.fetch_add(0, 1, 1)


async def main(xpu):
    lock = TicketLock(await xpu.window(np.zeros(2, np.int64)))
    stats = await xpu.window(np.zeros(3))
    async with lock:
        record = await stats.get(1, 0, 3)  # racy
        record += xpu.rank
    await stats.put(1, 0, record)  # racy
