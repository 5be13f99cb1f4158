"""Rank 1 counts its child job only after starting it, so the child's decrement alone can bring the count to
zero."""

import numpy as np


async def main(xpu):
    results = np.zeros((2, 4))
    win, pending = await xpu.window(results), await xpu.window(np.ones(1, np.int64))
    if xpu.rank == 1:
        await xpu.send(2, np.zeros(1))
        await pending.fetch_add(0, 0, 1)
        await win.put(0, 0, np.ones(4), signal=(pending, 0, -1))  # racy
    elif xpu.rank == 2:
        await xpu.recv(1)
        await xpu.compute("100us")
        await win.put(0, 4, np.ones(4), signal=(pending, 0, -1))
    elif xpu.rank == 0:
        await pending.wait_until(0, "<=", 0)
        return np.take(results, [0, 3, 4, 7])  # racy
    return None
