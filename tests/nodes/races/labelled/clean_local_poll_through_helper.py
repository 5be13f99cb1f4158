"""Clean: the helper's read of one element reaches a while test, so it is a flag read of the later put."""

import numpy as np


class Mailbox:
    def __init__(self):
        self.memory = np.zeros(9, np.int64)

    def has_mail(self):
        return self.memory[8]

    def body(self):
        return self.memory[:8].copy()


async def main(xpu):
    box = Mailbox()
    win = await xpu.window(box.memory)
    if xpu.rank == 1:
        await win.put(0, 0, np.arange(8))
        await win.put(0, 8, np.array([1]))
    elif xpu.rank == 0:
        while not box.has_mail():
            await xpu.compute("500ns")
        assert box.body().sum() == 28
