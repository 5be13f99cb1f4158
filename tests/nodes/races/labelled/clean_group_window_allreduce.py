"""Clean: each rank reduces and republishes only its own shard, and reads the rest after four signals."""

import numpy as np


async def main(xpu):
    gradient = np.zeros(16, np.float32)
    win = await xpu.group_window(gradient)
    shards = await xpu.group_window(np.zeros(1, np.int64))
    gradient += xpu.rank + 1
    await xpu.barrier()
    mine = await win.pull_reduced(4 * xpu.rank, 4)
    await win.push_all(4 * xpu.rank, mine, signal=(shards, 0, 1))
    await shards.wait_until(0, ">=", xpu.size)
    assert gradient.tolist() == [10] * 16
