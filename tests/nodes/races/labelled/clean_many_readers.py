"""Clean: the unordered accesses to the table are all reads, and out= names a private array."""

import numpy as np


async def main(xpu):
    table = np.arange(16.0)
    win = await xpu.window(table)
    pending = win.pull((xpu.rank + 1) % xpu.size, [(0, 8), (4, 12)])
    private = np.empty(16)
    np.multiply(table, 2, out=private)
    assert private[15] == 30
    np.copyto(private, table)
    assert np.sort(table)[0] == 0
    assert np.where(table > 7, table, 0).sum() == 92
    assert await win.load(0, 5) == 5
    front, back = await pending
    assert (front.sum(), back.sum()) == (28, 114)
    return table
