"""An xPU's own computing, which a fault can slow down or get wrong."""

from __future__ import annotations

from fabriclab.model.device import Context
from fabriclab.model.management import FaultFired, SetSpeed
from fabriclab.model.speeds import Pace, Speeds


class Processor:
    def __init__(self, context: Context) -> None:
        # The numbers of the `miscompute` faults that wait for an addition.
        self.armed: list[int] = []
        self._context = context
        self._clock = context.queue
        self._speeds = Speeds()

    @property
    def pace(self) -> Pace:
        return self._speeds.pace_of(self._context.address)

    def set_speed(self, command: SetSpeed) -> bool:
        """Says whether the rank needs a step, since it is computing."""
        return self._speeds.set(self._context.address, self._clock.now, command.speed, command.until)

    async def compute(self, work: int) -> None:
        """`work` is the time that it takes at full speed."""
        start = self._clock.now
        await self._speeds.wait_until(lambda: self.pace.end_of(start, work), lambda: self._clock.now)

    def gets_it_wrong(self) -> bool:
        """Asked at each addition. Each fault spoils one."""
        if not self.armed:
            return False
        context = self._context
        context.runtime.report(FaultFired(self._clock.now, context.address, self.armed.pop(0)))
        return True
