"""The orchestrator's own queue of actions in virtual time, and the order of those that tie.

Faults, the manager and the audits of waits do not run in any worker. Each is an action in this queue. Before
an action runs, the coordinator brings every worker up to its time, with all earlier events done and none of
that instant's. An action therefore sees the same fabric however the devices are spread over processes, and a
command that it sends reaches a device before any frame or timer of the same instant.

Actions often tie, since one change sets off others with no delay. They run in the order of their `Phase`, and
within a phase in the order in which they were queued. Both follow from the run alone, so ties are broken
alike in every run. The phases go from causes to effects. The links first reach their true state for that
instant, the manager then hears all the news that is due, and only then does it plan, once for all of it.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

from fabriclab.core.units import NEVER
from fabriclab.orchestrator.control.timeline import Event, EventKind
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind

# An endless fault would otherwise fill the memory with its repeats.
_MAX_TIMELINE_EVENTS = 10_000


class Phase(enum.IntEnum):
    # Ends come before beginnings, so a fault that begins as another ends is not undone by that one.
    FAULT_ENDS = enum.auto()
    FAULT_BEGINS = enum.auto()
    # The manager takes in news.
    HEARING = enum.auto()
    # The manager computes routes and groups, and sends them out.
    PLANNING = enum.auto()
    # The coordinator looks for waits that can never end.
    AUDIT = enum.auto()


class _Item(NamedTuple):
    time: int
    phase: Phase
    serial: int
    action: Callable[[], None]


class ControlQueue:
    def __init__(self) -> None:
        self.now = 0
        self.timeline: list[Event] = []
        self._heap: list[_Item] = []
        self._serials = itertools.count()

    @property
    def next_due(self) -> int:
        return self._heap[0].time if self._heap else NEVER

    def at(self, time: int, phase: Phase, action: Callable[[], None]) -> None:
        assert time >= self.now, (time, self.now)
        heapq.heappush(self._heap, _Item(min(time, NEVER), phase, next(self._serials), action))

    def cancel(self, action: Callable[[], None]) -> None:
        # A sorted list is a heap.
        self._heap = sorted(item for item in self._heap if item.action is not action)

    def run_next(self) -> None:
        item = heapq.heappop(self._heap)
        self.now = item.time
        item.action()

    def note(
        self, kind: EventKind | BringUpKind, what: str, time: int | None = None, where: str = ""
    ) -> None:
        """Adds an event to the timeline, by default at the present time."""
        if len(self.timeline) < _MAX_TIMELINE_EVENTS:
            self.timeline.append(Event(self.now if time is None else time, kind, what, where))
