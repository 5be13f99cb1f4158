"""How fast xPUs compute, over time. Work is given as the time that it takes at full speed."""

from __future__ import annotations

import asyncio
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from fabriclab.core.units import NEVER, SECOND

# The timer of `asyncio.sleep` calls this. To the hostile schedule, any other timer is a timeout.
END_OF_SLEEP: Callable[..., None] = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


class Pace:
    """The speeds of one xPU. It keeps those of the past, since computing may have begun under any of them."""

    def __init__(self) -> None:
        # For each stretch of one speed: its start, its speed, and what could be computed before it.
        self._starts = [0]
        self._speeds = [1.0]
        self._work_before = [0]

    def set(self, time: int, speed: float, until: int = NEVER) -> None:
        """Full speed is expected again at `until`. A later call replaces that forecast."""
        kept = bisect_right(self._starts, time)
        del self._starts[kept:], self._speeds[kept:], self._work_before[kept:]
        self._append(time, speed)
        if until < NEVER:
            self._append(until, 1.0)

    def _append(self, time: int, speed: float) -> None:
        self._work_before.append(self._work_by(time))
        self._starts.append(time)
        self._speeds.append(speed)

    def _work_by(self, time: int) -> int:
        stretch = bisect_right(self._starts, time) - 1
        length, speed = time - self._starts[stretch], self._speeds[stretch]
        return self._work_before[stretch] + (length if speed == 1 else int(length * speed))

    def work_between(self, start: int, end: int) -> int:
        return self._work_by(end) - self._work_by(start)

    def time_lost_by(self, time: int) -> int:
        return time - self._work_by(time)

    def end_of(self, start: int, work: int) -> int:
        if work <= 0:
            return start
        total = self._work_by(start) + work
        stretch = bisect_left(self._work_before, total) - 1
        left, speed = total - self._work_before[stretch], self._speeds[stretch]
        return self._starts[stretch] + (left if speed == 1 else math.ceil(left / speed))

    def outlook(self, time: int) -> tuple[float, int]:
        """The speed at that time, and when it is expected to end, as `set` takes them."""
        following = bisect_right(self._starts, time)
        until = self._starts[following] if following < len(self._starts) else NEVER
        return self._speeds[following - 1], until


class Speeds:
    """Those of the xPUs that one event loop runs, which is one xPU with frames and all of them at `flow`."""

    def __init__(self) -> None:
        # Only an xPU that was ever slowed has one.
        self.paces: dict[int, Pace] = {}
        self._sleepers: dict[asyncio.Future[None], None] = {}

    def set(self, xpu: int, time: int, speed: float, until: int) -> bool:
        """Says whether it has woken any computing, which must now work out its end again."""
        self.paces.setdefault(xpu, Pace()).set(time, speed, until)
        sleepers = [each for each in self._sleepers if not each.done()]
        for sleeper in sleepers:
            sleeper.set_result(None)
        return bool(sleepers)

    def pace_of(self, xpu: int) -> Pace:
        return self.paces.get(xpu) or _FULL_SPEED

    async def sleep(self, duration: int) -> None:
        """It ends early if a speed changes."""
        loop = asyncio.get_running_loop()
        sleeper = loop.create_future()
        timer = loop.call_later(duration / SECOND, END_OF_SLEEP, sleeper, None)
        self._sleepers[sleeper] = None
        try:
            await sleeper
        finally:
            timer.cancel()
            del self._sleepers[sleeper]

    async def wait_until(self, end: Callable[[], int], now: Callable[[], int]) -> None:
        """`end` is asked again whenever a speed has changed."""
        while (left := end() - now()) > 0:
            await self.sleep(left)


_FULL_SPEED = Pace()
