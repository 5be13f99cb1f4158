"""A flush on the pair's window does not complete the store to a rank outside the pair."""

import numpy as np


async def main(xpu):
    inbox = np.zeros(2, np.int64)
    world = await xpu.window(inbox)
    pair = await xpu.split(xpu.rank // 2)
    local = await pair.window(np.zeros(2, np.int64))
    if xpu.rank == 0:
        await world.store(1, 0, 7)
        await world.store(2, 0, 7)  # racy
        await local.flush()
    await xpu.barrier()
    return inbox.item(0)  # racy
