"""Clean: the consumer reads the block only after the signal that its put carries."""

import numpy as np


async def main(xpu):
    inbox = np.zeros(256, np.float32)
    win = await xpu.window(inbox)
    ready = await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await win.put(3, 0, np.arange(256), signal=(ready, 0, 1))
    elif xpu.rank == 3:
        await ready.wait_until(0, "==", 1)
        assert np.array_equal(inbox, np.arange(256))
