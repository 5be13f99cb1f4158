"""Clean: posted stores act in order at one peer, so seeing the last one covers the rest on any window."""

import numpy as np


async def main(xpu):
    descriptor = np.zeros(5, np.int64)
    win = await xpu.window(descriptor)
    doorbell = await xpu.window(np.zeros(1, np.uint8))
    target = (xpu.rank + 1) % xpu.size
    for field in range(5):
        await win.store(target, field, 10 * target + field)
    await doorbell.store(target, 0, 1)
    await doorbell.wait_until(0, "==", 1)
    for field, value in enumerate(descriptor):
        assert value == 10 * xpu.rank + field
