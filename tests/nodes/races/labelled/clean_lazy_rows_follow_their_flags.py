"""The iterators are made before anything has arrived, but each row is read only after its own signal."""

import functools

import numpy as np


def rows_of(matrix):
    yield from matrix


async def main(xpu):
    pages = np.zeros((5, 8), np.int64)
    win, ready = await xpu.window(pages), await xpu.window(np.zeros(5, np.int64))
    if xpu.rank == 1:
        batch = [(j * 8, np.full(8, j + 1)) for j in range(5)]
        for handle in win.push_stream(0, batch, signal=(ready, 0, 1)):
            await handle
    elif xpu.rank == 0:
        readers = [functools.partial(row.sum, dtype=np.int64) for row in rows_of(pages)]
        for j, (row, total) in enumerate(zip(pages, readers, strict=True)):
            await ready.wait_until(j, "==", 1)
            assert total() == 8 * max(row) == 8 * (j + 1)
