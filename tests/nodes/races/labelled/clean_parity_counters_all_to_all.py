"""A peer can signal the same parity again only after this rank's next round, so each wait needs all three of
its own."""

import asyncio

import numpy as np


async def main(xpu):
    banks = np.zeros((2, 4, 2), np.int64)
    win, counts = await xpu.window(banks), await xpu.window(np.zeros(2, np.int64))
    peers = [peer for peer in range(xpu.size) if peer != xpu.rank]
    for step in range(6):
        lap, bank = divmod(step, 2)
        at, payload = (bank * 4 + xpu.rank) * 2, np.array([step, xpu.rank])
        await asyncio.gather(*(win.put(peer, at, payload, signal=(counts, bank, 1)) for peer in peers))
        await counts.wait_until(bank, ">=", 3 * (lap + 1))
        assert banks[bank, peers].tolist() == [[step, peer] for peer in peers]
