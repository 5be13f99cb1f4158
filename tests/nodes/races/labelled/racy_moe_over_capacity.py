"""Racy: rank 1 routes more tokens than its share holds, so its last row lands on rank 2's first."""

import numpy as np

CAPACITY, HIDDEN = 2, 8


async def main(xpu):
    inbox = np.zeros((xpu.size * CAPACITY, HIDDEN), np.float32)
    win, done = await xpu.window(inbox), await xpu.window(np.zeros(1, np.int64))
    routes = np.array([0, 0, 0, 1, 2, 3] if xpu.rank == 1 else [0, 1, 1, 2, 3, 3])
    tokens = xpu.rng.random((len(routes), HIDDEN), np.float32)
    offset = xpu.rank * CAPACITY * HIDDEN
    for expert in range(xpu.size):
        await win.put(expert, offset, tokens[routes == expert].ravel(), signal=(done, 0, 1))  # racy
    await done.wait_until(0, ">=", xpu.size)
    return np.tanh(inbox)
