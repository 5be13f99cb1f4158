"""Clean: a barrier through rank 0's counter separates each put from the reads before and after it."""

import numpy as np


class CounterBarrier:
    def __init__(self, xpu, counters):
        self.xpu, self.counters, self.epoch = xpu, counters, 0

    async def wait(self):
        self.epoch += 1
        await self.counters.fetch_add(0, 0, 1)
        if self.xpu.rank == 0:
            await self.counters.wait_until(0, ">=", self.epoch * self.xpu.size)
            for peer in range(self.xpu.size):
                await self.counters.fetch_add(peer, 1, 1)
        await self.counters.wait_until(1, ">=", self.epoch)


async def main(xpu):
    cell = np.zeros(8)
    win = await xpu.window(cell)
    barrier = CounterBarrier(xpu, await xpu.window(np.zeros(2, np.int64)))
    for step in range(1, 3):
        await win.put((xpu.rank + step) % xpu.size, 0, np.full(8, xpu.rank))
        await barrier.wait()
        assert cell.mean() == (xpu.rank - step) % xpu.size
        await barrier.wait()
