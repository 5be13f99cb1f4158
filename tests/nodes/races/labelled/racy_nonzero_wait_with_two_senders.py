"""Either sender's signal can end the `!=` wait, so it says nothing of rank 1's row, however late rank 2
is."""

import numpy as np


async def main(xpu):
    rows = np.zeros((2, 8))
    win, bell = await xpu.window(rows), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank in (1, 2):
        if xpu.rank == 2:
            await xpu.compute("2ms")
        await win.put(0, (xpu.rank - 1) * 8, xpu.rng.random(8), signal=(bell, 0, 1))  # racy
    elif xpu.rank == 0:
        await bell.wait_until(0, "!=", 0)
        return np.argsort(rows[0])  # racy
    return None
