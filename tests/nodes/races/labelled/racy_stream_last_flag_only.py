"""Racy: the last tensor's flag says nothing of the earlier tensors of the stream."""

import numpy as np


async def main(xpu):
    kv = np.zeros((3, 128), np.float32)
    win, flags = await xpu.window(kv), await xpu.window(np.zeros(3, np.int64))
    if xpu.rank == 0:
        layers = [(128 * j, np.full(128, j + 1.0)) for j in range(3)]
        win.push_stream(3, layers, signal=(flags, 0, 1))  # racy
        await win.flush()
    elif xpu.rank == 3:
        await flags.wait_until(2, ">=", 1)
        return np.concatenate((kv[2], kv[0]))  # racy
    return None
