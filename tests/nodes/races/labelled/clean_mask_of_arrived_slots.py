"""Clean: the boolean mask selects only the slots whose senders have reported."""

import numpy as np


async def main(xpu):
    scores = np.zeros(xpu.size)
    win = await xpu.window(scores)
    if xpu.rank:
        await xpu.compute(f"{12 - 3 * xpu.rank}us")
        await win.put(0, xpu.rank, np.array([1.5 * xpu.rank]))
        await xpu.send(0, np.zeros(1))
        return
    arrived = np.zeros(xpu.size, bool)
    for _ in range(xpu.size - 1):
        peer, _notice = await xpu.recv_any()
        arrived[peer] = True
        assert scores[arrived].sum() == 1.5 * np.flatnonzero(arrived).sum()
