"""The owner fills and reads only the diagonal, while peers put the strict triangles on either side."""

import numpy as np


async def main(xpu):
    matrix = np.zeros((5, 5))
    win = await xpu.window(matrix)
    if xpu.rank == 0:
        np.fill_diagonal(matrix, 2)
        assert matrix.diagonal().sum() == 10
    elif xpu.rank == 1:
        await win.push(0, [(row * 5, np.ones(row)) for row in range(1, 5)])
    elif xpu.rank == 2:
        await win.push(0, [(row * 6 + 1, np.ones(4 - row)) for row in range(4)])
    await xpu.barrier()
    if xpu.rank == 0:
        np.testing.assert_allclose(matrix, np.eye(5) + 1)
