"""Racy: a barrier does not complete the push, whose handle is awaited only after it."""

import numpy as np


async def main(xpu):
    activations = np.zeros((4, 4), np.float32)
    win = await xpu.window(activations)
    handle = win.push((xpu.rank + 1) % xpu.size, [(0, np.ones(16))])  # racy
    await xpu.barrier()
    await handle
    return np.dot(activations.T, np.ones(4, np.float32))  # racy
