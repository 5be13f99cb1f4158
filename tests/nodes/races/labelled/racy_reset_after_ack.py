"""Racy: the consumer acknowledges before it resets the flag, so the reset races with the next signal."""

import numpy as np


async def main(xpu):
    slots, flag = np.zeros((2, 4)), np.zeros(1, np.int64)
    win, ready = await xpu.window(slots), await xpu.window(flag)
    if xpu.rank == 0:
        await win.put(1, 0, np.ones(4), signal=(ready, 0, 1))
        await xpu.recv(1)
        await win.put(1, 4, np.ones(4), signal=(ready, 0, 1))  # racy
    elif xpu.rank == 1:
        await ready.wait_until(0, ">=", 1)
        assert slots[0].sum() == 4
        await xpu.send(0, np.zeros(1))
        flag[0] = 0  # racy
    await xpu.barrier()
