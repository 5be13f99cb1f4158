"""Clean: the ranks write different bytes of one word, which is read whole only after a barrier."""

import numpy as np


async def main(xpu):
    word = np.zeros(1, np.uint32)
    lanes = word.view(np.uint8)
    win = await xpu.window(lanes)
    if xpu.rank == 0:
        lanes[0] = 0x11
    else:
        await win.put(0, xpu.rank, np.array([0x11], np.uint8))
    await xpu.barrier()
    if xpu.rank == 0:
        assert word[0] == 0x11111111
