"""Racy: the owner's mask is inverted, so it clears the slots that the peers fill."""

import numpy as np


async def main(xpu):
    slots = np.ones(8, np.int64)
    win = await xpu.window(slots)
    local = np.arange(8) % 2 == 0
    if xpu.rank == 0:
        slots[~local] = 0  # racy
    else:
        await win.put(0, 2 * xpu.rank + 1, np.array([xpu.rank]))  # racy
    await xpu.barrier()
    return slots[local]
