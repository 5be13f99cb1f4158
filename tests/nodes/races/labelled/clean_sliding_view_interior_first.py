"""The interior windows stop short of both ghost cells, and the edge windows are read after both signals."""

import numpy as np


async def main(xpu):
    cells = np.full(10, float(xpu.rank))
    win, arrived = await xpu.window(cells), await xpu.window(np.zeros(1, np.int64))
    left, right = (xpu.rank - 1) % xpu.size, (xpu.rank + 1) % xpu.size
    sent = [
        win.push(left, [(9, cells[1:2])], signal=(arrived, 0, 1)),
        win.push(right, [(0, cells[8:9])], signal=(arrived, 0, 1)),
    ]
    triples = np.lib.stride_tricks.sliding_window_view(cells, 3)
    np.testing.assert_allclose(triples[1:-1] @ np.ones(3), 3 * xpu.rank)
    await arrived.wait_until(0, "==", 2)
    assert triples[[0, -1]].sum() == left + right + 4 * xpu.rank
    for handle in sent:
        await handle
