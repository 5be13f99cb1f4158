"""Clean: before the signal the receiver only makes views and asks for sizes, which touch nothing."""

import numpy as np


async def main(xpu):
    raw = np.zeros(24, np.float32)
    win, ready = await xpu.window(raw), await xpu.window(np.zeros(1, np.int64))
    if xpu.rank == 2:
        await win.put(0, 0, np.arange(24), signal=(ready, 0, 1))
    elif xpu.rank == 0:
        tiles = raw.reshape(4, 6)
        views = {"columns": tiles.T, "bits": raw.view(np.uint32), "odd": raw[1::2], "last": tiles[-1]}
        assert len(views["odd"]) == 12
        assert views["columns"].shape == (6, 4)
        assert views["bits"].dtype == np.uint32
        await ready.wait_until(0, ">=", 1)
        assert views["columns"][1].tolist() == [1, 7, 13, 19]
        assert views["last"].min() == 18
