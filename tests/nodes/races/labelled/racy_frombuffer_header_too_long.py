"""The header is taken as 17 bytes, so its checksum reads the first byte of a body that is still arriving."""

import zlib

import numpy as np


async def main(xpu):
    packet = np.zeros(32, np.uint32)
    win = await xpu.window(packet)
    if xpu.rank == 1:
        await win.put(0, 0, np.arange(4))
        await xpu.send(0, np.zeros(1))
        await win.put(0, 4, np.arange(28))  # racy
    elif xpu.rank == 0:
        await xpu.recv(1)
        header = np.frombuffer(packet, np.uint8, count=17)
        return zlib.crc32(header.tobytes())  # racy
    return None
