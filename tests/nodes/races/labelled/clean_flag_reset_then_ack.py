"""Clean: the consumer resets its flag before the message that allows the next signal."""

import numpy as np


async def main(xpu):
    mailbox, flag = np.zeros(8, np.int32), np.zeros(1, np.int32)
    win, full = await xpu.window(mailbox), await xpu.window(flag)
    for turn in range(4):
        if xpu.rank == 2:
            await win.put(1, 0, np.full(8, turn), signal=(full, 0, 1))
            await xpu.recv(1)
        elif xpu.rank == 1:
            await full.wait_until(0, "==", 1)
            assert mailbox.min() == mailbox.max() == turn
            flag[0] = 0
            await xpu.send(2, np.zeros(1))
