"""The latch reaches zero only by all three decrements, and is rearmed before the broadcast that starts a
round."""

import numpy as np


async def main(xpu):
    parts, left = np.zeros((3, 4)), np.zeros(1, np.int64)
    win, latch = await xpu.window(parts), await xpu.window(left)
    for step in range(1, 5):
        if xpu.rank == 0:
            left[0] = 3
        job = await xpu.broadcast(np.full(4, float(step)))
        if xpu.rank:
            await win.put(0, (xpu.rank - 1) * 4, job * xpu.rank, signal=(latch, 0, -1))
        else:
            await latch.wait_until(0, "==", 0)
            assert np.einsum("ij->", parts) == 24 * step
