"""Racy: the data and the flag are in flight together, so the flag may land first."""

import asyncio

import numpy as np


async def main(xpu):
    frame = np.zeros(512, np.uint8)
    win, valid = await xpu.window(frame), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 3:
        await asyncio.gather(
            win.put(2, 0, np.full(512, 255)),  # racy
            valid.put(2, 0, np.array([1])),
        )
    elif xpu.rank == 2:
        await valid.wait_until(0, "==", 1)
        return frame.tobytes()  # racy
    return None
