"""The generator is made before the acknowledgement, but reads the rows only after it."""

import numpy as np


async def main(xpu):
    rows = np.zeros((4, 4))
    win = await xpu.window(rows)
    totals = []
    for step in range(2):
        if xpu.rank == 1:
            await win.put(0, 0, np.full(16, step))  # racy
            await xpu.send(0, np.zeros(1))
            await xpu.recv(0)
        elif xpu.rank == 0:
            await xpu.recv(1)
            sums = (float(row.sum()) for row in rows)  # racy
            await xpu.send(1, np.zeros(1))
            totals.extend(sums)
    return totals
