"""A ticket lock built on atomics. It guards a read and a write that would otherwise lose updates.

fabriclab run plain --program examples/lock.py --set links.loss=5% --param rounds=20
"""

import contextlib

import numpy as np

HOME = 0
NEXT_TICKET, NOW_SERVING = 0, 1


@contextlib.asynccontextmanager
async def holding(lock):
    ticket = await lock.fetch_add(HOME, NEXT_TICKET, 1)
    while await lock.load(HOME, NOW_SERVING) != ticket:
        pass
    try:
        yield
    finally:
        # What the holder wrote, on any rank, must land before the next one gets in.
        await lock.flush()
        await lock.fetch_add(HOME, NOW_SERVING, 1)


async def main(xpu):
    lock = await xpu.window(np.zeros(2, np.int64))
    account = await xpu.window(np.zeros(1, np.int64))
    bank = xpu.size - 1

    for _ in range(xpu.params.get("rounds", 5)):
        async with holding(lock):
            balance = await account.load(bank, 0)
            await account.store(bank, 0, balance + xpu.rank + 1)

    await xpu.barrier()
    return await account.load(bank, 0)
