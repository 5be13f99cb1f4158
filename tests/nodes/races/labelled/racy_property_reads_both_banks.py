"""The property takes its peak over both banks, though only the front one has been handed over."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Banks:
    memory: np.ndarray
    front: int = 0

    @property
    def peak(self):
        return max(self.memory.flat)  # racy


async def main(xpu):
    banks = Banks(np.zeros((2, 8)))
    win, filled = await xpu.window(banks.memory), await xpu.window(np.zeros(2, np.int64))
    if xpu.rank == 1:
        for bank in range(2):
            await win.put(0, bank * 8, np.full(8, bank + 1), signal=(filled, bank, 1))  # racy
    elif xpu.rank == 0:
        await filled.wait_until(banks.front, "==", 1)
        return float(banks.peak)
    return None
