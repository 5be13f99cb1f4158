"""The last to arrive has seen every fetch_add, and resets the count before it flips each rank's sense."""

import numpy as np


class Barrier:
    def __init__(self, size, count, senses):
        self.size, self.count, self.senses, self.sense = size, count, senses, 0

    async def __call__(self):
        self.sense ^= 1
        if await self.count.fetch_add(0, 0, 1) == self.size - 1:
            await self.count.put(0, 0, np.zeros(1, np.int64))
            for peer in range(self.size):
                await self.senses.store(peer, 0, self.sense)
        await self.senses.wait_until(0, "==", self.sense)


async def main(xpu):
    inbox = np.zeros(4, np.int64)
    win = await xpu.window(inbox)
    count, senses = [await xpu.window(np.zeros(1, np.int64)) for _ in range(2)]
    barrier = Barrier(xpu.size, count, senses)
    for step in range(5):
        await win.put((xpu.rank + 1) % xpu.size, 0, np.full(4, step))
        await barrier()
        assert list(inbox) == [step] * 4
        await barrier()
