"""The first task to finish announces the whole batch, though the slow chunk's put has not returned."""

import asyncio

import numpy as np


async def main(xpu):
    chunks = np.zeros((3, 4096), np.float32)
    win = await xpu.window(chunks)

    async def upload(index):
        await xpu.compute(f"{1 + 200 * index}us")
        await win.put(1, index * 4096, np.full(4096, index))  # racy

    if xpu.rank == 0:
        tasks = [asyncio.create_task(upload(index)) for index in range(3)]
        for position, finished in enumerate(asyncio.as_completed(tasks)):
            await finished
            if position == 0:
                xpu.start_send(1, np.zeros(1))
    elif xpu.rank == 1:
        await xpu.recv(0)
        return np.stack(list(chunks)).sum(axis=1)  # racy
    return None
