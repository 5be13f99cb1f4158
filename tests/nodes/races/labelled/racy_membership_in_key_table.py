"""The `in` test scans a table for a missing key while peers insert theirs with compare_swap."""

import numpy as np


async def main(xpu):
    keys = np.zeros(8, np.int64)
    win = await xpu.window(keys)
    if xpu.rank == 0:
        return 999 in keys  # racy
    key = 100 + xpu.rank
    slot = key % 2
    while await win.compare_swap(0, slot, 0, key) != 0:  # racy
        slot += 1
    return slot
