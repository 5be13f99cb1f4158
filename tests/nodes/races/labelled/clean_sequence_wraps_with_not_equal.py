"""Waiting for a changed sequence number survives wrap-around, and each message is acknowledged before the
next."""

import numpy as np


async def main(xpu):
    mailbox = np.zeros(4, np.int64)
    win, sequence = await xpu.window(mailbox), await xpu.window(np.zeros(1, np.uint8))
    for step in range(1, 14):
        number, previous = step % 4, (step - 1) % 4
        if xpu.rank == 1:
            win.push(2, [(0, np.full(4, step))], ack="implicit")
            await sequence.store(2, 0, number)
            await sequence.wait_until(0, "==", number)
        elif xpu.rank == 2:
            await sequence.wait_until(0, "!=", previous)
            first, *_, last = mailbox
            assert first == last == step
            await sequence.store(1, 0, number)
