"""A stored bound method scrubs the buffer on leaving the block, before the reader has said that it is
done."""

import contextlib
import functools

import numpy as np


async def main(xpu):
    scratch = np.ones(32)
    win = await xpu.window(scratch)
    if xpu.rank == 0:
        scrub = functools.partial(scratch.fill, 0)
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: scrub())  # racy
            await xpu.send(1, np.array([32]))
        await xpu.recv(1)
    elif xpu.rank == 1:
        (count,) = await xpu.recv(0)
        await win.get(0, 0, int(count))  # racy
        await xpu.send(0, np.zeros(1))
