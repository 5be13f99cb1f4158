"""Clean: a load from the same peer completes the posted stores before the notice is sent."""

import numpy as np


async def main(xpu):
    registers = np.zeros(4, np.uint32)
    win, status = await xpu.window(registers), await xpu.window(np.ones(1, np.uint32))
    if xpu.rank == 0:
        for index, value in [(0, 1), (1, 2), (0, 3), (3, 4)]:
            await win.store(2, index, value)
        assert await status.load(2, 0) == 1
        await xpu.send(2, np.zeros(1))
    elif xpu.rank == 2:
        await xpu.recv(0)
        assert tuple(registers) == (3, 2, 0, 4)
