"""The owner's put, add.at and take select only even bins, and the peers add only to odd ones."""

import numpy as np


async def main(xpu):
    bins = np.zeros(8, np.int64)
    win = await xpu.window(bins)
    if xpu.rank == 0:
        np.put(bins, [0, 4], [10, 20])
        np.add.at(bins, [0, 2, 2, -2], 1)
        assert np.take(bins, [0, 2, 4, 6]).tolist() == [11, 2, 20, 1]
    else:
        await win.fetch_add(0, 2 * xpu.rank - 1, xpu.rank)
    await xpu.barrier()
    assert xpu.rank or bins[1::2].tolist() == [1, 2, 3, 0]
