"""Racy: the allreduce reads its input as it starts, before it orders anything against the peer's put."""

import numpy as np


async def main(xpu):
    bucket = np.ones(24, np.float32)
    win = await xpu.window(bucket)
    if xpu.rank == 3:
        correction = np.full(4, 0.25)
        await win.put(1, 20, correction)  # racy
    total = await xpu.allreduce(bucket)  # racy
    return total / xpu.size
