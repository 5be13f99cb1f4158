"""Racy: pop returns a view and gives the credit back, so the slot is read while it may be refilled."""

import numpy as np


class Receiver:
    def __init__(self, ring, counters):
        self.ring, self.counters, self.head = ring, counters, 0

    async def pop(self):
        await self.counters.wait_until(0, ">", self.head)
        item = self.ring[self.head % len(self.ring)]
        self.head += 1
        await self.counters.fetch_add(0, 1, 1)
        return item


async def main(xpu):
    ring = np.zeros((2, 8), np.int64)
    win, counters = await xpu.window(ring), await xpu.window(np.array([0, 2]))
    log = []
    if xpu.rank == 0:
        for n in range(5):
            await counters.wait_until(1, ">", n)
            await win.put(1, n % 2 * 8, np.full(8, n), signal=(counters, 0, 1))  # racy
    elif xpu.rank == 1:
        receiver = Receiver(ring, counters)
        for _ in range(5):
            item = await receiver.pop()
            log.append(item.tolist())  # racy
    return log
