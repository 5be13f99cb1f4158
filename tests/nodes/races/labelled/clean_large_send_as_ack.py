"""Clean: a send above 64 KiB returns only after the recv has started, which follows the receiver's read."""

import numpy as np


async def main(xpu):
    settings = np.full(4, 5)
    win = await xpu.window(settings)
    if xpu.rank == 0:
        await xpu.send(1, np.zeros(64 * 1024 + 1, np.uint8))
        await win.put(1, 0, np.full(4, 6))
    elif xpu.rank == 1:
        await xpu.compute("10us")
        assert settings.tolist() == [5] * 4
        await xpu.recv(0)
    await xpu.barrier()
    assert settings[0] == (6 if xpu.rank == 1 else 5)
