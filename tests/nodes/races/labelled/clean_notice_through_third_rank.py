"""Clean: the finished put is ordered before the read by a message, an atomic and another message."""

import numpy as np


async def main(xpu):
    data = np.zeros(12)
    win, baton = await xpu.window(data), await xpu.window(np.zeros(1, np.int64))
    match xpu.rank:
        case 0:
            await win.put(3, 0, np.ones(12))
            await xpu.send(1, np.zeros(1), tag=7)
        case 1:
            await xpu.recv(0, tag=7)
            await baton.fetch_add(2, 0, 1)
        case 2:
            await baton.wait_until(0, ">=", 1)
            await xpu.send(3, np.zeros(1))
        case 3:
            await xpu.recv_any()
            assert data @ data == 12
