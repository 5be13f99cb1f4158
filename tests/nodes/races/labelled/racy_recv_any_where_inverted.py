"""After the first notice, np.where picks the rows of the ranks that have not reported yet."""

import numpy as np


async def main(xpu):
    rows = np.zeros((4, 4))
    win = await xpu.window(rows)
    if xpu.rank:
        await win.put(0, xpu.rank * 4, np.full(4, xpu.rank))  # racy
        await xpu.send(0, np.zeros(1))
        return None
    peer, _ = await xpu.recv_any()
    reported = np.arange(4) == peer
    early = np.where(reported[:, None], 0.0, rows)  # racy
    for _ in range(2):
        await xpu.recv_any()
    return early
