"""Clean: done() being true completes the push, so the barrier after it orders the neighbour's read."""

import numpy as np


async def main(xpu):
    received = np.zeros((2, 50), np.int32)
    win = await xpu.window(received)
    batch = [(0, np.full(50, xpu.rank)), (50, np.full(50, -xpu.rank))]
    handle = win.push((xpu.rank + 1) % xpu.size, batch)
    while not handle.done():
        await xpu.compute("1us")
    await xpu.barrier()
    left = (xpu.rank - 1) % xpu.size
    assert np.array_equal(np.concatenate([received[0], -received[1]]), np.full(100, left))
