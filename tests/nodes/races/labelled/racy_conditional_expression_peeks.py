"""A flag tested in a conditional expression outside any loop is a plain read, and races with the store."""

import numpy as np


async def main(xpu):
    throttle = np.zeros(1, np.int64)
    win = await xpu.window(throttle)
    if xpu.rank == 3:
        await win.store(0, 0, 1)  # racy
        await win.flush()
    elif xpu.rank == 0:
        await xpu.compute("100us")
        return 8 if throttle[0] else 64  # racy
    return None
