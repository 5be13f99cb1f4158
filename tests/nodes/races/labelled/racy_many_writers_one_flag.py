"""Racy: several finders put to the same flag, and nothing orders those puts."""

import numpy as np


async def main(xpu):
    found = await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await found.wait_until(0, "!=", 0)
        return
    candidates = range(10 * xpu.rank, 10 * xpu.rank + 10)
    if any(n % 13 == 0 for n in candidates):
        await found.put(0, 0, np.array([1]))  # racy
