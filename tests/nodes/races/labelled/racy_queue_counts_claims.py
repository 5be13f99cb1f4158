"""Racy: the master waits for every job to be claimed, which does not mean that its result is written."""

import numpy as np

JOBS = 6


async def worker(cursor, results):
    while (job := int(await cursor.fetch_add(0, 0, 1))) < JOBS:
        await results.put(0, job, np.array([job * job]))  # racy


async def main(xpu):
    squares = np.zeros(JOBS, np.int64)
    results, cursor = await xpu.window(squares), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank:
        return await worker(cursor, results)
    await cursor.wait_until(0, ">=", JOBS)
    return [int(square) for square in squares]  # racy
