"""A push_all's signal vouches for the local copy alone, but rank 1 goes on to read rank 2's."""

import numpy as np


async def main(xpu):
    weights = np.zeros(64, np.float32)
    win, ready = await xpu.group_window(weights), await xpu.group_window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await win.push_all(0, np.ones(64), signal=(ready, 0, 1))  # racy
    await ready.wait_until(0, ">=", 1)
    if xpu.rank == 1:
        replica = await win.get(2, 0, 64)  # racy
        return bool(np.array_equal(replica, weights))
    return None
