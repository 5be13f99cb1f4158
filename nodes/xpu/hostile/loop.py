"""The loop of a rank that the hostile schedule stalls, as an operating system might deschedule it.

A stall stops the whole rank with its timers, and the rank then goes on exactly where it stopped. Its own
tasks and sleeps therefore keep their order, and only other ranks can tell that it was slow.
"""

from __future__ import annotations

import asyncio

from fabriclab.core.events import Timer
from fabriclab.core.units import NEVER
from fabriclab.model.device import Context
from fabriclab.model.management import MANAGEMENT_LATENCY, TimeoutDue
from fabriclab.model.speeds import END_OF_SLEEP
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.nodes.xpu.hostile.delays import Delays, Lane

# The other xPUs hear this much later that they are to stand aside.
_TIME_TO_STAND_ASIDE = 2 * MANAGEMENT_LATENCY


class HostileLoop(VirtualLoop):
    def __init__(self, context: Context, alarm: Timer, delays: Delays, *, may_start_late: bool) -> None:
        super().__init__(context.queue, alarm)
        self._context = context
        self._delays = delays
        # The start and the end of the stall that the rank is in.
        self._stall: tuple[int, int] | None = None
        # The latest time at which it was let run.
        self._woken_at = -1 if may_start_late else context.queue.now
        self._is_stopping = False
        # By the `id` of its handle, the length of each timeout that has yet to have its second chance.
        self._timeouts: dict[int, int] = {}
        self._last_chance_ended = 0

    def has_ready(self) -> bool:
        now = self._clock.now
        if self._stall:
            start, end = self._stall
            if self._delays.stands_aside_until <= now < end:
                self._alarm.set(end)
                return False
            self._stall = None
            self._woken_at = now
            self._postpone_timers(now - start)
        self._give_second_chances()
        if not super().has_ready():
            return False
        if now != self._woken_at and self._draw_stall(Lane.WAKE):
            return False
        self._woken_at = now
        return True

    def run_round(self) -> int:
        count = len(self._ready)
        for done in range(1, count + 1):
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()
            if self._stall:
                # The task that stalled has just queued itself, and must go on before any other.
                self._ready.rotate(1)
                return done
        return count

    async def linger(self) -> None:
        """May stall the rank in a call that did not have to wait."""
        if not self._is_stopping and self._draw_stall(Lane.CALL):
            await asyncio.sleep(0)

    def cancel_tasks(self) -> None:
        # A rank that is being stopped gets no more time, so its `finally` blocks must not stall.
        self._is_stopping = True
        self._stall = None
        super().cancel_tasks()

    def _draw_stall(self, lane: Lane) -> bool:
        delay = self._delays.draw(lane)
        if delay:
            end = self._clock.now + delay
            self._stall = (self._clock.now, end)
            self._alarm.set(end)
        return bool(delay)

    def _postpone_timers(self, by: int) -> None:
        self._timers[:] = sorted(
            (min(deadline + by, NEVER - 1), serial, handle) for deadline, serial, handle in self._timers
        )

    def _add_timer(self, deadline: int, handle: asyncio.TimerHandle) -> None:
        super()._add_timer(deadline, handle)
        if handle._callback is not END_OF_SLEEP and deadline > self._clock.now:  # type: ignore[attr-defined]
            self._timeouts[id(handle)] = deadline - self._clock.now

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._timeouts.pop(id(handle), None)
        super()._timer_handle_cancelled(handle)

    def _give_second_chances(self) -> None:
        """Puts off a timeout that is due, and has the schedule stand aside on every xPU meanwhile.

        Other ranks may have fallen behind by all the time since the last such chance, so that is how long
        this one lasts. The rank's other timers move too, so that a sleep still outlasts a shorter timeout.
        """
        now = self._clock.now
        if not self._timeouts or self._timers[0][0] > now:
            return
        due = [id(handle) for deadline, _, handle in self._timers if deadline <= now]
        lengths = [self._timeouts.pop(each) for each in due if each in self._timeouts]
        if not lengths:
            return
        grace = max(now - self._last_chance_ended, *lengths) + _TIME_TO_STAND_ASIDE
        until = min(now + grace, NEVER - 1)
        self._postpone_timers(grace)
        self._last_chance_ended = until
        self._context.runtime.report(TimeoutDue(now, self._context.address, until))
