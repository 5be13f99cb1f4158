"""Clean: the producer refills a half only after the consumer has said that it is drained."""

import numpy as np

WIDTH = 32
STEPS = 6


async def main(xpu):
    halves = np.zeros((2, WIDTH), np.int64)
    win = await xpu.window(halves)
    filled = await xpu.window(np.zeros(2, np.int64))
    drained = await xpu.window(np.zeros(2, np.int64))
    for step in range(STEPS):
        lap, half = divmod(step, 2)
        if xpu.rank == 0:
            await drained.wait_until(half, ">=", lap)
            await win.put(1, half * WIDTH, np.full(WIDTH, step), signal=(filled, half, 1))
        elif xpu.rank == 1:
            await filled.wait_until(half, ">=", lap + 1)
            assert halves[half].sum() == step * WIDTH
            await drained.fetch_add(0, half, 1)
