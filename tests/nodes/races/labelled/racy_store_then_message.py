"""Racy: a message does not complete the posted store before it."""

import numpy as np


async def main(xpu):
    config = np.zeros(4, np.int32)
    win = await xpu.window(config)
    if xpu.rank == 0:
        for peer in range(1, xpu.size):
            await win.store(peer, 2, 4096)  # racy
            await xpu.send(peer, np.array([2]), tag=1)
        return None
    (changed,) = await xpu.recv(0, tag=1)
    return int(config[changed])  # racy
