"""Each free completes the unawaited pushes, before the same bytes are read and opened again as another
type."""

import numpy as np


async def main(xpu):
    pool = np.zeros(64, np.uint8)
    right, left = (xpu.rank + 1) % xpu.size, (xpu.rank - 1) % xpu.size
    for dtype in (np.int16, np.float64, np.uint32):
        view = pool.view(dtype)
        view.fill(0)
        win = await xpu.window(view)
        win.push(right, [(0, np.full(len(view), xpu.rank + 1))], ack="implicit")
        await win.free()
        assert set(view.tolist()) == {left + 1}
