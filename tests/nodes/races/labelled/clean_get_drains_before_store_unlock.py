"""A get on another window of the third rank completes the implicit pushes before a store releases the
lock."""

import numpy as np


async def main(xpu):
    account = np.zeros(8, np.int64)
    win, lock = await xpu.window(account), await xpu.window(np.zeros(1, np.int64))
    fence = await xpu.window(np.zeros(2, np.int8))
    for _ in range(2):
        while await lock.compare_swap(0, 0, 0, 1):
            await xpu.compute("2us")
        low, high = np.split(await win.get(3, 0, 8) + 1, 2)
        win.push(3, [(0, low)], ack="implicit")
        win.push(3, [(4, high)], ack="implicit")
        await fence.get(3, 0, 2)
        await lock.store(0, 0, 0)
    await xpu.barrier()
    if xpu.rank == 3:
        np.testing.assert_array_equal(account, 8)
