"""The epoch is one element that a helper returns, and it reaches the `if` that leaves the loop through a
variable."""

import dataclasses
import itertools

import numpy as np


@dataclasses.dataclass
class Channel:
    payload: np.ndarray
    control: np.ndarray

    @property
    def epoch(self):
        return self.control.item(1)


async def main(xpu):
    channel = Channel(np.zeros(6), np.zeros(2, np.int64))
    win, control = await xpu.window(channel.payload), await xpu.window(channel.control)
    if xpu.rank == 2:
        await win.put(0, 0, np.arange(6))
        await control.store(0, 1, 9)
    elif xpu.rank == 0:
        for _ in itertools.count():
            epoch = channel.epoch
            if epoch == 9:
                break
            await xpu.compute("1us")
        assert np.searchsorted(channel.payload, 3.5) == 4
