"""Racy: checking the version afterwards does not order the reader's get against the writer's update."""

import numpy as np


async def main(xpu):
    position = np.zeros(3)
    record, version = await xpu.window(position), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 0:
        await xpu.recv(1)
        await version.fetch_add(0, 0, 1)
        position += 1.5  # racy
        await version.fetch_add(0, 0, 1)
    elif xpu.rank == 1:
        for attempt in range(20):
            first = await version.load(0, 0)
            if attempt == 0:
                await xpu.send(0, np.zeros(1))
            copy = await record.get(0, 0, 3)  # racy
            second = await version.load(0, 0)
            if first == second and first % 2 == 0:
                return copy
    return None
