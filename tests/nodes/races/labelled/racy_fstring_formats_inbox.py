"""A log line formats the whole inbox before the wait for its signal."""

import numpy as np


async def main(xpu):
    inbox = np.zeros(4, np.int64)
    win, ready = await xpu.window(inbox), await xpu.window(np.zeros(1, np.int64))
    log = []
    if xpu.rank == 1:
        await win.put(0, 0, np.arange(4), signal=(ready, 0, 1))  # racy
    elif xpu.rank == 0:
        log.append(f"waiting with {inbox}")  # racy
        await ready.wait_until(0, "==", 1)
        log.append(f"received {inbox}")
    return log
