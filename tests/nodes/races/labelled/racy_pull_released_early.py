"""Racy: the reader releases both pages after awaiting only the second page's handle."""

import numpy as np


def recycle(pages):
    pages.fill(-1)  # racy


async def main(xpu):
    pages = np.arange(64)
    win = await xpu.window(pages)
    if xpu.rank == 2:
        first, second = win.pull_stream(1, [(0, 32), (32, 32)])  # racy
        tail = await second
        await xpu.send(1, np.zeros(1))
        return [await first, tail]
    if xpu.rank == 1:
        await xpu.recv(2)
        recycle(pages)
    return None
