"""The loader shuffles for the next epoch once one of its three readers has finished."""

import numpy as np


async def main(xpu):
    order = np.arange(24)
    win = await xpu.window(order)
    if xpu.rank:
        batch = await win.get(0, (xpu.rank - 1) * 8, 8)  # racy
        await xpu.send(0, np.array([len(batch)]))
        return
    await xpu.recv_any()
    xpu.rng.shuffle(order)  # racy
    for _ in range(2):
        await xpu.recv_any()
