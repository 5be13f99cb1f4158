"""The tasks of a rank count as one, so the worker's read follows the wait that another task made."""

import asyncio

import numpy as np


async def main(xpu):
    inbox = np.zeros(8, np.int64)
    win, ready = await xpu.window(inbox), await xpu.window(np.zeros(1, np.int64))
    arrived = asyncio.Event()

    async def listen():
        await ready.wait_until(0, "==", 1)
        arrived.set()

    async def work():
        await arrived.wait()
        return await asyncio.to_thread(np.roll, inbox, 1)

    async with asyncio.TaskGroup() as group:
        rolled = group.create_task(work())
        group.create_task(listen())
        group.create_task(win.put(xpu.rank ^ 1, 0, np.arange(8), signal=(ready, 0, 1)))
    assert rolled.result().tolist() == [7, 0, 1, 2, 3, 4, 5, 6]
