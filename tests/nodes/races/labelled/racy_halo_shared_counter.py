"""Racy: both neighbours add to one counter, so a count of 1 does not say that the left halo is there."""

import numpy as np


async def main(xpu):
    line = np.full(10, float(xpu.rank))
    win, halos = await xpu.window(line), await xpu.window(np.zeros(1, np.int64))
    left, right = (xpu.rank - 1) % xpu.size, (xpu.rank + 1) % xpu.size
    await win.put(right, 0, line[8:9], signal=(halos, 0, 1))  # racy
    await win.put(left, 9, line[1:2], signal=(halos, 0, 1))
    await halos.wait_until(0, ">=", 1)
    west = line[0] - line[1]  # racy
    await halos.wait_until(0, ">=", 2)
    east = line[9] - line[8]
    return float(west + east)
