"""Racy: the monitor's reads of the counters feed no loop test, so they are plain and race with the adds."""

import numpy as np


async def main(xpu):
    progress = np.zeros(xpu.size, np.int64)
    win = await xpu.window(progress)
    ranking = []
    if xpu.rank == 0:
        await xpu.compute("10us")
        ranking = sorted(range(1, xpu.size), key=lambda peer: progress[peer])  # racy
    else:
        for _ in range(xpu.rank):
            await win.fetch_add(0, xpu.rank, 1)  # racy
    await xpu.barrier()
    return ranking
