"""The owner grows down from the top through a reversed view, and stops just short of what the peer fills from
below."""

import numpy as np


async def main(xpu):
    arena = np.zeros(16, np.int64)
    win = await xpu.window(arena)
    if xpu.rank == 0:
        top = arena[:8:-1]
        np.cumsum(np.ones(7, np.int64), out=top)
        np.clip(top, 2, 6, out=top)
        xpu.rng.shuffle(top)
        assert sorted(top) == [2, 2, 3, 4, 5, 6, 6]
    elif xpu.rank == 1:
        await win.put(0, 0, np.full(9, -1))
    await xpu.barrier()
    assert xpu.rank or arena.sum() == 19
