"""Racy: the tensors of one push land in any order, so the flag among them does not cover the body."""

import numpy as np


async def main(xpu):
    packet = np.zeros(33, np.int64)
    win = await xpu.window(packet)
    if xpu.rank == 1:
        await win.push(0, [(0, np.arange(32)), (32, np.array([1]))])  # racy
    elif xpu.rank == 0:
        while packet[32] == 0:
            await xpu.compute("1us")
        return bool(np.array_equal(packet[:32], np.arange(32)))  # racy
    return None
