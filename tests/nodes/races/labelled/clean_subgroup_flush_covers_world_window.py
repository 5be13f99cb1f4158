"""A flush on the pair's window completes the stores to the partner on the world's window as well."""

import numpy as np


async def main(xpu):
    inbox = np.zeros(3, np.int64)
    world = await xpu.window(inbox)
    pair = await xpu.split(xpu.rank % 2, key=-xpu.rank)
    local = await pair.window(np.zeros(1))
    partner = xpu.rank ^ 2
    for index in range(3):
        await world.store(partner, index, xpu.rank + index)
    await local.flush()
    await pair.barrier()
    assert [*inbox] == [partner, partner + 1, partner + 2]
