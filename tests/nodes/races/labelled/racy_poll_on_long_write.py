"""Racy: the polled element is written as part of a longer put, which a flag read does race with."""

import numpy as np


async def main(xpu):
    status = await xpu.window(np.zeros(4, np.int64))
    if xpu.rank == 0:
        await xpu.compute("15us")
        await status.put(2, 0, np.array([1, 0, 0, 99]))  # racy
    elif xpu.rank == 1:
        for _ in range(40):
            if await status.load(2, 0) == 1:  # racy
                break
            await xpu.compute("2us")
    await xpu.barrier()
