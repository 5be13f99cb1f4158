"""Racy: a send of exactly 64 KiB is eager, so its return does not show that the receiver has read."""

import numpy as np


async def main(xpu):
    scale = np.ones(4)
    win = await xpu.window(scale)
    if xpu.rank == 0:
        await xpu.compute("10us")
        await xpu.send(1, np.zeros(16384, np.float32))
        await win.put(1, 0, np.full(4, 2.0))  # racy
    elif xpu.rank == 1:
        factor = max(scale)  # racy
        return float((await xpu.recv(0)).sum() * factor)
    return None
