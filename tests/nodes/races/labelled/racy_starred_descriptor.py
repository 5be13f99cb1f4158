"""The signal covers only the first two words of the descriptor, but the starred call unpacks all three."""

import numpy as np


def span(base, length, stride):
    return int(base + length * stride)


async def main(xpu):
    descriptor = np.zeros(3, np.int64)
    win, ready = await xpu.window(descriptor), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 2:
        await win.put(3, 0, np.array([64, 8]), signal=(ready, 0, 1))
        await win.put(3, 2, np.array([4]))  # racy
    elif xpu.rank == 3:
        await ready.wait_until(0, "!=", 0)
        return span(*descriptor)  # racy
    return None
