"""Clean: implicit pushes from one rank land in order, so a count of n covers the first n."""

import numpy as np


async def main(xpu):
    chunks = np.zeros(3 * 64, np.float32)
    win, count = await xpu.window(chunks), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 3:
        for n in range(3):
            win.push(0, [(64 * n, np.full(64, n + 1.0))], signal=(count, 0, 1), ack="implicit")
        await win.flush()
    if xpu.rank == 0:
        for n in range(3):
            chunk = chunks.reshape(3, 64)[n]
            await count.wait_until(0, ">", n)
            assert chunk.sum() == 64 * (n + 1)
