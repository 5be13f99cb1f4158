"""Every rank draws tickets from one counter. However many frames are lost, no ticket is drawn twice.

fabriclab run plain --program examples/counter.py --set links.loss=10% --param draws=200
"""

import numpy as np


async def main(xpu):
    draws = xpu.params.get("draws", 20)
    counter = np.zeros(1, np.int64)
    window = await xpu.window(counter)

    drawn = np.zeros(draws * xpu.size, np.int32)
    for _ in range(draws):
        drawn[await window.fetch_add(0, 0, 1)] += 1

    times_drawn = await xpu.allreduce(drawn)
    if xpu.rank == 0:
        return {"counter": counter[0], "each ticket drawn once": bool((times_drawn == 1).all())}
    return None
