"""The band that rank 2 puts includes one diagonal element, which rank 0 fills at the same time."""

import numpy as np


async def main(xpu):
    matrix = np.zeros((6, 6))
    win = await xpu.window(matrix)
    if xpu.rank == 0:
        np.fill_diagonal(matrix, 1.0)  # racy
    elif xpu.rank == 2:
        for row in range(1, 6):
            width = min(row + row // 5, 6)
            await win.put(0, row * 6, np.full(width, 0.5))  # racy
    await xpu.barrier()
