"""Racy: only rank 0 waits for all the arrivals, so the others read their neighbours' puts too early."""

import numpy as np


async def arrive(xpu, counter):
    await counter.fetch_add(0, 0, 1)
    if xpu.rank == 0:
        await counter.wait_until(0, ">=", xpu.size)


async def main(xpu):
    words = np.zeros(4, np.uint32)
    win, counter = await xpu.window(words), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank:
        await win.put(xpu.rank % 3 + 1, 0, np.full(4, xpu.rank))  # racy
    await arrive(xpu, counter)
    checksum = 0
    for byte in words.view(np.uint8):  # racy
        checksum ^= int(byte)
    return checksum
