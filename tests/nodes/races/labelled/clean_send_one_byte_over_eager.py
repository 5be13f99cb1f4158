"""A message one byte above 64 KiB ends only after its recv has started, which follows the receiver's get."""

import numpy as np


async def main(xpu):
    settings = np.arange(8)
    win = await xpu.window(settings)
    handle = xpu.start_send((xpu.rank + 1) % xpu.size, np.zeros(65537, np.uint8))
    left = (xpu.rank - 1) % xpu.size
    assert (await win.get(left, 0, 8)).tolist() == list(range(8))
    await xpu.recv(left)
    await handle
    np.putmask(settings, settings > 3, 0)
    assert settings.sum() == 6
