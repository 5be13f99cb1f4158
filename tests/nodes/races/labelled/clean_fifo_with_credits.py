"""Clean: puts go one at a time, and a slot's credit goes back only after the slot is copied out."""

import numpy as np

DEPTH, TAIL, CREDITS = 3, 0, 1


class Fifo:
    def __init__(self, slots, win, control):
        self.slots, self.win, self.control = slots, win, control
        self.count = 0

    async def write(self, peer, item):
        await self.control.wait_until(CREDITS, ">", self.count - DEPTH)
        await self.win.put(peer, self.count % DEPTH * 4, item, signal=(self.control, TAIL, 1))
        self.count += 1

    async def read(self, peer):
        await self.control.wait_until(TAIL, ">", self.count)
        item = self.slots[self.count % DEPTH].copy()
        self.count += 1
        await self.control.fetch_add(peer, CREDITS, 1)
        return item


async def main(xpu):
    slots = np.zeros((DEPTH, 4), np.int32)
    fifo = Fifo(slots, await xpu.window(slots), await xpu.window(np.zeros(2, np.int64)))
    partner = xpu.rank ^ 1
    for n in range(8):
        if xpu.rank % 2 == 0:
            await fifo.write(partner, np.full(4, n))
        else:
            assert (await fifo.read(partner)).tolist() == [n] * 4
