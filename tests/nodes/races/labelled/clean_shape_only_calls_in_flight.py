"""While the put is in flight, the owner only makes views and arrays of the same shape, which read nothing."""

import numpy as np


async def main(xpu):
    grid = np.zeros((4, 6))
    win, ready = await xpu.window(grid), await xpu.window(np.zeros(1, np.int64))
    sent = win.push((xpu.rank + 1) % xpu.size, [(0, np.arange(24))], signal=(ready, 0, 1))
    total = np.zeros_like(grid)
    same = np.asarray(grid)
    left, right = np.split(same, 2, axis=1)
    mirrored, tiled = np.flip(grid, 1), np.broadcast_to(grid, (2, 4, 6))
    diagonal = np.diagonal(grid)
    label = f"{len(grid)} rows of {grid.dtype}, {np.shape(tiled)}"
    await ready.wait_until(0, "==", 1)
    total += mirrored
    assert (total[0, 0], left[1, 0], right[0, 0], tiled[1, 3, 5]) == (5, 6, 3, 23)
    assert diagonal.tolist() == [0, 7, 14, 21]
    await sent
    return label
