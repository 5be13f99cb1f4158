"""Clean: fetch_add gives each job one owner, and the master waits for every job's signal."""

import numpy as np

JOBS = 9


async def main(xpu):
    inputs, outputs = np.arange(JOBS), np.zeros(JOBS, np.int64)
    source, sink = await xpu.window(inputs), await xpu.window(outputs)
    counts = await xpu.window(np.zeros(2, np.int64))
    if xpu.rank == 0:
        await counts.wait_until(1, ">=", JOBS)
        assert list(outputs) == [n * n for n in inputs]
        return
    while (job := int(await counts.fetch_add(0, 0, 1))) < JOBS:
        value = await source.get(0, job, 1)
        await xpu.compute(f"{xpu.rank}us")
        await sink.put(0, job, value**2, signal=(counts, 1, 1))
