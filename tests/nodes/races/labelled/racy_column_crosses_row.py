"""Racy: the column that the owner scales has one element in the row that a peer writes."""

import numpy as np


def scale_column(matrix, column, factor):
    matrix[:, column] *= factor  # racy


async def main(xpu):
    tile = np.ones((6, 5))
    win = await xpu.window(tile)
    if xpu.rank == 0:
        scale_column(tile, 3, 0.5)
    elif xpu.rank == 1:
        await win.put(0, 4 * 5, np.arange(5))  # racy
    await xpu.barrier()
    return float(tile.trace())
