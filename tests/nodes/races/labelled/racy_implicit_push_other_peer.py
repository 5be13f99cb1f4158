"""Racy: a signal to rank 2 says nothing of the implicit push to rank 1, though its handle has ended."""

import numpy as np


async def main(xpu):
    blob = await xpu.window(np.zeros(100, np.uint8))
    length = np.zeros(1, np.int64)
    index, news = await xpu.window(length), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await blob.push(1, [(0, np.arange(60, dtype=np.uint8))], ack="implicit")  # racy
        await index.put(2, 0, np.array([60]), signal=(news, 0, 1))
    elif xpu.rank == 2:
        await news.wait_until(0, ">=", 1)
        return await blob.get(1, 0, int(length[0]))  # racy
    return None
