"""Polling with all() on the array reads three elements at once, which is a plain read and races with the
signals."""

import numpy as np


async def main(xpu):
    data, arrived = np.zeros((3, 4)), np.zeros(3, np.int64)
    win, flags = await xpu.window(data), await xpu.window(arrived)
    if xpu.rank:
        row = xpu.rank - 1
        await win.put(0, row * 4, np.ones(4), signal=(flags, row, 1))  # racy
    else:
        while not arrived.all():  # racy
            await xpu.compute("1us")
    await xpu.barrier()
    return data.sum().item()
