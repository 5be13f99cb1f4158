"""What the orchestrator itself has to do, in virtual time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

from fabriclab.core.units import NEVER

# The order of what is due together.
FAULT_ENDS, FAULT_BEGINS, HEARING, PLANNING, AUDIT = range(5)

_MAX_EVENTS = 10_000


class Event(NamedTuple):
    time: int
    kind: str
    what: str
    # The link or device, for the manager's news of one.
    where: str = ""


class ControlQueue:
    def __init__(self) -> None:
        self.now = 0
        # What a person would want to read of it, up to a limit.
        self.timeline: list[Event] = []
        self._items: list[tuple[int, int, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    @property
    def next_due(self) -> int:
        return self._items[0][0] if self._items else NEVER

    def at(self, time: int, phase: int, action: Callable[[], None]) -> None:
        assert time >= self.now, (time, self.now)
        heapq.heappush(self._items, (min(time, NEVER), phase, next(self._serials), action))

    def cancel(self, action: Callable[[], None]) -> None:
        self._items = sorted(item for item in self._items if item[3] is not action)

    def run_next(self) -> None:
        self.now, _, _, action = heapq.heappop(self._items)
        action()

    def note(self, kind: str, what: str, time: int | None = None, where: str = "") -> None:
        if len(self.timeline) < _MAX_EVENTS:
            self.timeline.append(Event(self.now if time is None else time, kind, what, where))
