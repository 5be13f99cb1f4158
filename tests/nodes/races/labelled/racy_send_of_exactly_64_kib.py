"""A message of exactly 64 KiB is eager, so its return does not show that the receiver has finished
reading."""

import numpy as np


async def main(xpu):
    settings = np.arange(8)
    win = await xpu.window(settings)
    if xpu.rank == 0:
        await xpu.send(1, np.zeros(16384, np.float32))
        np.putmask(settings, np.arange(8) % 2 == 0, -1)  # racy
    elif xpu.rank == 1:
        await win.get(0, 0, 8)  # racy
        await xpu.recv(0)
