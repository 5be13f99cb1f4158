"""A sender's SACK scoreboard: which of its segments are in flight, acknowledged, or taken for lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from fabriclab.transport.segments import Segment


class Scoreboard:
    __slots__ = ("_sacked", "base", "in_flight", "lost", "next_psn", "resends")

    def __init__(self) -> None:
        self.next_psn = 0
        # Every PSN below `base` is acknowledged, and so is `base + i` for each bit i of `_sacked`.
        self.base = 0
        self._sacked = 0
        # Both are by PSN. `in_flight` is in order of last transmission.
        self.in_flight: dict[int, Segment] = {}
        self.lost: dict[int, Segment] = {}
        # Those of the lost segments that must wait for a window before they are sent again.
        self.resends: deque[Segment] = deque()

    def newly_acknowledged(self, first_missing: int, sack: memoryview) -> Iterator[int]:
        """Takes in an acknowledgement, and yields its PSNs. A SACKed one comes again as `base` passes it."""
        if first_missing > self.base:
            yield from range(self.base, first_missing)
            self._sacked >>= first_missing - self.base
            self.base = first_missing
        if not sack:
            return
        # An acknowledgement that was overtaken counts its bits from an older base.
        fresh = (int.from_bytes(sack) >> (self.base - first_missing)) & ~self._sacked
        self._sacked |= fresh
        while fresh:
            lowest_bit = fresh & -fresh
            yield self.base + lowest_bit.bit_length() - 1
            fresh ^= lowest_bit

    def sent_before(self, time: int) -> list[Segment]:
        """The segments in flight that were last sent before this time, oldest first."""
        segments = []
        for segment in self.in_flight.values():
            if segment.sent >= time:
                break
            segments.append(segment)
        return segments

    def mark_lost(self, segment: Segment) -> None:
        self.lost[segment.psn] = self.in_flight.pop(segment.psn)

    def unacknowledged(self) -> list[Segment]:
        return [*self.in_flight.values(), *self.lost.values()]

    def clear(self) -> None:
        self.in_flight.clear()
        self.lost.clear()
        self.resends.clear()
