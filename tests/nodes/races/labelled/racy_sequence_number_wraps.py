"""When the sequence number wraps to 0 in the last step, the `>=` wait passes on the previous number."""

import numpy as np


async def main(xpu):
    mailbox = np.zeros(4, np.int64)
    win, sequence = await xpu.window(mailbox), await xpu.window(np.zeros(1, np.uint8))
    seen = []
    for step in range(1, 17):
        number = step % 16
        if xpu.rank == 1:
            await xpu.recv(0)
            await win.put(0, 0, np.full(4, step))  # racy
            await sequence.put(0, 0, np.array([number]))
        elif xpu.rank == 0:
            xpu.start_send(1, np.zeros(1))
            await sequence.wait_until(0, ">=", number)
            seen.append(mailbox.tolist())  # racy
    return seen
