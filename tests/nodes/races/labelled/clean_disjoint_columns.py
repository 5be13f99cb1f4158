"""Clean: the peers store into their own columns while the owner works on column 0."""

import numpy as np


async def main(xpu):
    matrix = np.zeros((5, xpu.size), np.int64)
    win = await xpu.window(matrix)
    if xpu.rank == 0:
        matrix[:, 0] = [4, 2, 0, 3, 1]
        matrix.T[0].sort()
        matrix.reshape(-1)[:: xpu.size] += 1
        assert matrix[:, 0].sum() == 15
    else:
        for row in range(5):
            await win.store(0, row * xpu.size + xpu.rank, xpu.rank)
        await win.flush()
    await xpu.barrier()
    if xpu.rank == 0:
        assert matrix.sum(axis=0).tolist() == [15, 5, 10, 15]
