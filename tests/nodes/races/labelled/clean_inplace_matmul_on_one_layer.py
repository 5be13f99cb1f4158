"""The owner's @= through a dict changes one layer, while the peer pulls only the other."""

import numpy as np


async def main(xpu):
    flat = np.ones(32)
    layers = dict(zip(("frozen", "tuned"), flat.reshape(2, 4, 4), strict=True))
    win = await xpu.window(flat)
    handle = win.pull((xpu.rank + 1) % xpu.size, [(0, 16)])
    layers["tuned"] @= layers["frozen"]
    (frozen,) = await handle
    assert frozen.sum() == 16
    assert np.all(layers["tuned"] == 4)
