"""The length is polled as one element in a while test, and is stored only after the text's put has
returned."""

import numpy as np


async def main(xpu):
    text, length = np.zeros(32, np.uint8), np.full(1, -1)
    win, header = await xpu.window(text), await xpu.window(length)
    if xpu.rank == 3:
        await win.put(1, 0, np.frombuffer(b"all links up", np.uint8))
        await header.store(1, 0, 12)
    elif xpu.rank == 1:
        while not 0 <= (count := int(length[0])) <= len(text):
            await xpu.compute("500ns")
        assert text[:count].tobytes() == b"all links up"
