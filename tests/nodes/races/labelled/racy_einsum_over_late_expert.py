"""Rank 0 waits for two of the three experts, but its einsum reads the rows of all three."""

import numpy as np


async def main(xpu):
    outputs = np.zeros((3, 16))
    win, ready = await xpu.window(outputs), await xpu.window(np.zeros(3, np.int64))
    if xpu.rank:
        row = xpu.rank - 1
        await win.put(0, row * 16, np.full(16, xpu.rank), signal=(ready, row, 1))  # racy
        return None
    for row in range(1, len(outputs)):
        await ready.wait_until(row, "==", 1)
    return np.einsum("e,eh->h", [0.5, 0.25, 0.25], outputs)  # racy
