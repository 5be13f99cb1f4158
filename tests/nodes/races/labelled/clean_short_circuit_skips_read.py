"""Every expression that names the unfinished half stops before it would read it."""

import numpy as np


async def main(xpu):
    values = np.array([5, 3, 0, 0])
    win = await xpu.window(values)
    if xpu.rank == 1:
        await win.put(0, 2, np.array([7, 8]))
    elif xpu.rank == 0:
        chosen = values[0] if values[1] else values[2]
        fallback = values[1] or values[3]
        ascending = values[0] < values[1] < values[2]
        assert (chosen, fallback, ascending) == (5, 3, False)
    await xpu.barrier()
    assert xpu.rank or values.tolist() == [5, 3, 7, 8]
