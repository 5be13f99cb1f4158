"""The MCS lock is handed on while the holder's implicit push to a third rank is still posted."""

import numpy as np

NEXT, GRANTED, NOBODY = 0, 1, -1


async def main(xpu):
    links = np.array([NOBODY, 0])
    node, tail = await xpu.window(links), await xpu.window(np.array([NOBODY]))
    ledger = await xpu.window(np.zeros(4, np.int64))
    if xpu.rank == 3:
        return
    before = NOBODY
    while (seen := await tail.compare_swap(0, 0, before, xpu.rank)) != before:
        before = int(seen)
    if before != NOBODY:
        await node.store(before, NEXT, xpu.rank)
        await node.wait_until(GRANTED, "==", 1)
    balance = await ledger.get(3, 0, 4)  # racy
    await ledger.push(3, [(0, balance + 1)], ack="implicit")  # racy
    if await tail.compare_swap(0, 0, xpu.rank, NOBODY) != xpu.rank:
        await node.wait_until(NEXT, "!=", NOBODY)
        await node.store(int(links[NEXT]), GRANTED, 1)
