"""Clean: a row barrier and then a column barrier order the put before the diagonal rank's get."""

import numpy as np


async def main(xpu):
    win = await xpu.window(np.zeros(8, np.int32))
    row = await xpu.split(xpu.rank // 2)
    column = await xpu.split(xpu.rank % 2)
    if xpu.rank == 0:
        await win.put(2, 0, np.arange(8))
    await row.barrier()
    await column.barrier()
    if xpu.rank == 3:
        assert (await win.get(2, 0, 8)).tolist() == list(range(8))
