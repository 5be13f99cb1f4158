"""Clean: the interior is updated while the halos fly, and the halos are read after both signals."""

import numpy as np


async def main(xpu):
    grid = np.zeros((6, 8))
    grid[1:-1] = xpu.rank
    win, arrived = await xpu.window(grid), await xpu.window(np.zeros(1, np.int64))
    up, down = (xpu.rank - 1) % xpu.size, (xpu.rank + 1) % xpu.size
    sends = [
        win.push(up, [(40, grid[1])], signal=(arrived, 0, 1)),
        win.push(down, [(0, grid[4])], signal=(arrived, 0, 1)),
    ]
    grid[2:4] *= 2
    await arrived.wait_until(0, ">=", 2)
    for handle in sends:
        await handle
    np.add(grid[1], grid[0], out=grid[1])
    grid[4] += grid[5]
    assert grid[1:-1, 0].tolist() == [xpu.rank + up, 2 * xpu.rank, 2 * xpu.rank, xpu.rank + down]
