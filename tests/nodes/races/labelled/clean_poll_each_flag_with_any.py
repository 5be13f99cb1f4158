"""The while test reads the flags one element at a time, and ends only once it has seen each sender's
store."""

import numpy as np


async def main(xpu):
    rows, done = np.zeros((4, 4), np.int64), np.zeros(4, np.int64)
    win, flags = await xpu.window(rows), await xpu.window(done)
    if xpu.rank:
        await win.put(0, xpu.rank * 4, np.full(4, xpu.rank))
        await flags.store(0, xpu.rank, 1)
        return
    while any(done[peer] == 0 for peer in range(1, xpu.size)):
        await xpu.compute("1us")
    assert sorted(rows[:, 0]) == [0, 1, 2, 3]
