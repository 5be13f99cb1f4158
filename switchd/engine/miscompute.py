"""The `miscompute` fault: a result that is wrong before any CRC is taken of it."""

from __future__ import annotations

from fabriclab.model.device import Context
from fabriclab.model.management import FaultFired

# In an element's highest byte, this bit is part of the exponent of every float.
_BIT = 0x10


class MiscomputeFault:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._armed: list[int] = []

    def arm(self, fault: int) -> None:
        self._armed.append(fault)

    def spoil(self, result: memoryview, item_size: int) -> memoryview:
        if not (self._armed and result):
            return result
        context = self._context
        wrong = bytearray(result)
        context.runtime.report(FaultFired(context.queue.now, context.address, self._armed.pop(0)))
        wrong[item_size - 1] ^= _BIT
        return memoryview(bytes(wrong))
