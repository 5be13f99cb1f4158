"""Racy: the inner node forwards its buffer before it waits for its parent's signal."""

import numpy as np

TREE = {0: [1, 2], 1: [3]}


async def main(xpu):
    payload = np.full(48, 7 if xpu.rank == 0 else 0, np.int32)
    win, got = await xpu.window(payload), await xpu.window(np.zeros(1, np.int64))
    for child in TREE.get(xpu.rank, []):
        await win.put(child, 0, payload, signal=(got, 0, 1))  # racy
    if xpu.rank != 0:
        await got.wait_until(0, ">=", 1)
    return payload.copy()
