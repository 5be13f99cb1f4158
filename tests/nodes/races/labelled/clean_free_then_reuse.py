"""Clean: free completes the posted pushes, so the array can be sorted and opened again."""

import numpy as np


async def main(xpu):
    scratch = np.zeros(xpu.size, np.int64)
    for epoch in range(2):
        win = await xpu.window(scratch)
        for peer in range(xpu.size):
            win.push(peer, [(xpu.rank, np.array([epoch - xpu.rank]))], ack="implicit")
        await win.free()
        scratch.sort()
        assert scratch.tolist() == [epoch + n for n in range(-3, 1)]
        scratch.fill(0)
