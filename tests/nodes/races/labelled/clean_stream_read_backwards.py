"""Clean: each layer of a compressed stream is read after its own flag, though in reverse order."""

import numpy as np


async def main(xpu):
    cache = np.zeros((4, 256), np.float32)
    win, landed = await xpu.window(cache), await xpu.window(np.zeros(6, np.int64))
    if xpu.rank == 1:
        batch = [(256 * j, np.full(256, 2.0**j, np.float32)) for j in range(4)]
        for handle in win.push_stream(2, batch, signal=(landed, 2, 1), compress="fp8"):
            await handle
    elif xpu.rank == 2:
        for j in reversed(range(len(cache))):
            await landed.wait_until(2 + j, ">=", 1)
            assert np.allclose(cache[j], 2.0**j, rtol=0.07)
            cache[j].fill(0)
