"""Each holder's put has returned before it passes the MCS lock on, and a node is reset only once its stores
were seen."""

import numpy as np

NEXT, GRANTED, NOBODY = 0, 1, -1


async def main(xpu):
    links, balance = np.zeros(2, np.int64), np.zeros(4, np.int64)
    node, ledger = await xpu.window(links), await xpu.window(balance)
    tail = await xpu.window(np.array([NOBODY]))
    for _ in range(3):
        links[NEXT], links[GRANTED] = NOBODY, 0
        before = NOBODY
        while (seen := await tail.compare_swap(0, 0, before, xpu.rank)) != before:
            before = int(seen)
        if before != NOBODY:
            await node.store(before, NEXT, xpu.rank)
            await node.wait_until(GRANTED, "==", 1)
        await ledger.put(3, 0, await ledger.get(3, 0, 4) + 1)
        if await tail.compare_swap(0, 0, xpu.rank, NOBODY) != xpu.rank:
            await node.wait_until(NEXT, "!=", NOBODY)
            await node.store(int(links[NEXT]), GRANTED, 1)
    await xpu.barrier()
    assert xpu.rank != 3 or all(balance == 12)
