"""Clean: the owner recycles a page only after the reader has awaited that page's own handle."""

import numpy as np


async def main(xpu):
    pages = np.repeat(np.arange(1, 4), 32)
    win = await xpu.window(pages)
    if xpu.rank == 1:
        handles = win.pull_stream(0, [(32 * page, 32) for page in range(3)])
        for page in (2, 0, 1):
            assert set(await handles[page]) == {page + 1}
            await xpu.send(0, np.array([page]))
    elif xpu.rank == 0:
        for _ in range(3):
            (page,) = await xpu.recv(1)
            pages[32 * page : 32 * (page + 1)] = 0
        assert not pages.any()
