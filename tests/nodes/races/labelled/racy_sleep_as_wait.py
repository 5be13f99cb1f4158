"""Racy: the consumer trusts a long delay, and time orders nothing."""

import asyncio

import numpy as np


async def main(xpu):
    samples = np.zeros(64)
    win = await xpu.window(samples)
    if xpu.rank == 2:
        await win.put(0, 0, np.linspace(0, 1, 64))  # racy
    if xpu.rank == 0:
        await asyncio.sleep(0.001)
        return float(np.mean(samples))  # racy
    return None
