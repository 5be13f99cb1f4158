"""The last sliding window of the interior pass includes the ghost cell, which is awaited only afterwards."""

import numpy as np


async def main(xpu):
    cells = np.arange(10.0)
    win, arrived = await xpu.window(cells), await xpu.window(np.zeros(1, np.int64))
    left = (xpu.rank - 1) % xpu.size
    sent = win.push(left, [(9, cells[:1].copy())], signal=(arrived, 0, 1))  # racy
    triples = np.lib.stride_tricks.sliding_window_view(cells, 3)
    interior = triples[1:].mean(axis=1)  # racy
    await arrived.wait_until(0, ">=", 1)
    await sent
    return interior
