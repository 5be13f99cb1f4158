"""Racy: the signal on the scales says nothing of the explicit push of the values that is still in flight."""

import numpy as np


async def main(xpu):
    values, scales = np.zeros(64, np.int8), np.zeros(2, np.float32)
    value_win, scale_win = await xpu.window(values), await xpu.window(scales)
    ready = await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        pending = value_win.push(1, [(0, np.arange(64))])  # racy
        await scale_win.put(1, 0, np.array([0.5, 2.0]), signal=(ready, 0, 1))
        await pending
    elif xpu.rank == 1:
        await ready.wait_until(0, ">=", 1)
        factors = scales[:, None].copy()
        blocks = values.reshape(2, 32)
        return factors * blocks  # racy
    return None
