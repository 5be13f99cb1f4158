"""What is known to come before what, by vector clocks. Time plays no part, only the program's order.

A *lane* does one thing after another, and counts them. Each stream is a lane, and so are the collectives of
each group. A send, a recv and a future's callback overlap all else, so each takes a lane for itself. A lane's
clock says how many things of every lane have surely ended before its next one starts.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Hashable
from typing import Any


class Kind(enum.Enum):
    STREAM = enum.auto()
    GROUP = enum.auto()
    MESSAGE = enum.auto()
    CALLBACK = enum.auto()


class Lane:
    def __init__(self, kind: Kind, name: str = "") -> None:
        self.kind = kind
        self.name = name
        self.count = 0
        self.clock: Clock = {}
        # A callback that is still running keeps its lane.
        self.is_taken = False

    @property
    def is_of_calls(self) -> bool:
        return self.kind in (Kind.GROUP, Kind.MESSAGE)

    def advance(self) -> None:
        self.count += 1
        self.clock[self] = self.count

    def learn(self, other: Clock) -> None:
        join(self.clock, other)


Clock = dict[Lane, int]


def join(clock: Clock, other: Clock) -> None:
    for lane, count in other.items():
        if clock.get(lane, 0) < count:
            clock[lane] = count


class Order:
    """The lanes of one rank."""

    def __init__(self, default_stream: Any) -> None:
        self.default = Lane(Kind.STREAM, "the default stream")
        self._streams: weakref.WeakKeyDictionary[Any, Lane] = weakref.WeakKeyDictionary()
        self._streams[default_stream] = self.default
        self._side_streams = 0
        # The streams that are alive, and those dropped since the last wait for all of them.
        self._unsynchronized: set[Lane] = set()
        self._groups: dict[Hashable, Lane] = {}
        # What the host has stood still for. That comes before all that it starts later, on any stream.
        self._host: Clock = {}
        # All that has been started, and all that anything has waited for.
        self.started: Clock = {}
        self.awaited: Clock = {}

    def of_stream(self, stream: Any) -> Lane:
        lane = self._streams.get(stream)
        if lane is None:
            self._side_streams += 1
            lane = self._streams[stream] = Lane(Kind.STREAM, f"side stream {self._side_streams}")
            lane.learn(self._host)
            self._unsynchronized.add(lane)
        return lane

    def of_all_streams(self) -> Clock:
        """All that any stream has done or waited for, even one that the script has dropped."""
        clock: Clock = {}
        for lane in (self.default, *self._unsynchronized):
            join(clock, lane.clock)
        self._unsynchronized = set(self._streams.values())
        return clock

    def of_group(self, group: Hashable) -> Lane:
        return self._groups.setdefault(group, Lane(Kind.GROUP))

    def spare(self, kind: Kind, after: Clock) -> Lane:
        """A lane for one thing. Clocks stay short, since one whose last thing comes before is used again."""
        free = (lane for lane, count in after.items() if lane.kind is kind and count == lane.count)
        return next((lane for lane in free if not lane.is_taken), None) or Lane(kind)

    def advance(self, lane: Lane) -> None:
        lane.advance()
        self.started[lane] = lane.count

    def wait(self, lane: Lane, clock: Clock) -> None:
        lane.learn(clock)
        join(self.awaited, clock)

    def wait_on_the_host(self, clock: Clock) -> None:
        join(self._host, clock)
        for lane in self._streams.values():
            self.wait(lane, clock)
