"""Clean: senders reserve disjoint rows with fetch_add, and each expert waits for all the senders."""

import numpy as np

HIDDEN = 4


async def main(xpu):
    rows = np.zeros((16, HIDDEN), np.float32)
    win = await xpu.window(rows)
    cursor = await xpu.window(np.zeros(1, np.int64))
    senders = await xpu.window(np.zeros(1, np.int64))
    for expert in range(xpu.size):
        count = 1 + (xpu.rank + expert) % 3
        first = int(await cursor.fetch_add(expert, 0, count))
        tokens = np.full(count * HIDDEN, xpu.rank + 1)
        await win.put(expert, first * HIDDEN, tokens, signal=(senders, 0, 1))
    await senders.wait_until(0, ">=", xpu.size)
    expected = sum((1 + (source + xpu.rank) % 3) * (source + 1) for source in range(xpu.size))
    assert np.dot(rows, np.ones(HIDDEN)).sum() == expected * HIDDEN
