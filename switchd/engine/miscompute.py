"""The `miscompute` fault: a result that is wrong before any CRC is taken of it."""

from __future__ import annotations

from fabriclab.core.payload import Payload, real_bytes
from fabriclab.model.device import NetworkContext
from fabriclab.model.management import FaultFired

# In an element's highest byte, this bit is part of the exponent of every float.
_EXPONENT_BIT = 0x10


class MiscomputeFault:
    def __init__(self, context: NetworkContext) -> None:
        self._context = context
        # The numbers of the faults that wait for a result.
        self._armed: list[int] = []

    def arm(self, fault: int) -> None:
        self._armed.append(fault)

    def spoil(self, result: Payload, item_size: int) -> Payload:
        """The result, with one bit of its first element flipped if a fault is waiting."""
        if not (self._armed and result):
            return result
        context = self._context
        wrong = bytearray(real_bytes(result))
        wrong[item_size - 1] ^= _EXPONENT_BIT
        fault = self._armed.pop(0)
        context.runtime.report(FaultFired(context.queue.now, context.address, fault))
        return memoryview(bytes(wrong))
