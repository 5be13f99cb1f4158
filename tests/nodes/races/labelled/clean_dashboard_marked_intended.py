"""The only unordered access is the dashboard's read of all the gauges, which is marked as intended."""

import numpy as np


async def main(xpu):
    gauges = np.zeros(4, np.int64)
    win = await xpu.window(gauges)
    lines = []
    for _ in range(5):
        if xpu.rank:
            await win.fetch_add(0, xpu.rank, 2)
        else:
            lines.append(f"{sum(gauges)} done: {gauges}")  # race: intended, since stale figures will do
            await xpu.compute("2us")
    await xpu.barrier()
    assert xpu.rank or gauges.tolist() == [0, 10, 10, 10]
    return lines
