"""Clean: the windows overlap, but the two puts at the same index touch different bytes."""

import numpy as np


async def main(xpu):
    arena = np.zeros(24, np.int32)
    whole = await xpu.window(arena)
    tail = await xpu.window(arena[8:])
    if xpu.rank == 1:
        await whole.put(0, 0, np.full(8, 1))
    if xpu.rank == 2:
        await tail.put(0, 0, np.full(8, 2))
    if xpu.rank == 0:
        arena[16:] = 3
    await xpu.barrier()
    assert (await whole.get(0, 0, 24)).tolist() == [1] * 8 + [2] * 8 + [3] * 8
