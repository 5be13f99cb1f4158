"""Racy: the guarded store is posted to rank 3, and releasing a lock on rank 0 does not complete it."""

import numpy as np


async def main(xpu):
    mutex = await xpu.window(np.zeros(1, np.int64))
    tally = await xpu.window(np.zeros(1, np.int64))
    if xpu.rank in (1, 2):
        while await mutex.compare_swap(0, 0, 0, 1):
            await xpu.compute("2us")
        value = await tally.load(3, 0)  # racy
        await tally.store(3, 0, value + 1)  # racy
        await mutex.compare_swap(0, 0, 1, 0)
    await tally.flush()
