"""Clean: each hop of the ring has its own landing row and its own flag."""

import numpy as np


async def main(xpu):
    hops = xpu.size - 1
    landing = np.zeros((hops, 16))
    win, flags = await xpu.window(landing), await xpu.window(np.zeros(hops, np.int32))
    outgoing = np.full(16, xpu.rank + 1.0)
    total = outgoing.copy()
    for hop in range(hops):
        await win.put((xpu.rank + 1) % xpu.size, hop * 16, outgoing, signal=(flags, hop, 1))
        await flags.wait_until(hop, "!=", 0)
        outgoing = landing[hop]
        total += outgoing
    assert np.all(total == 10)
