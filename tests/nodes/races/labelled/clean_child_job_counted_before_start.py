"""The parent's completed increment comes before both decrements, and a second counter proves that both jobs
ended."""

import numpy as np


async def main(xpu):
    results, counts = np.zeros((2, 4)), np.array([1, 0])
    win, counters = await xpu.window(results), await xpu.window(counts)
    if xpu.rank == 1:
        await counters.fetch_add(0, 0, 1)
        await xpu.send(2, np.zeros(1))
    elif xpu.rank == 2:
        await xpu.recv(1)
    if xpu.rank in (1, 2):
        win.push(0, [((xpu.rank - 1) * 4, np.ones(4))], signal=(counters, 0, -1), ack="implicit")
        await counters.fetch_add(0, 1, 1)
    elif xpu.rank == 0:
        await counters.wait_until(1, "==", 2)
        assert counts.tolist() == [0, 2]
        assert results.all()
