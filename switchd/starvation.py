"""Times how long strict priority keeps each class of one port from the wire."""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.model.frames import DATA_CLASS, class_bit
from fabriclab.model.readings import Starvation
from fabriclab.model.settings import TrafficClass


class StarvationGauge:
    def __init__(self, channel: int, classes: Sequence[TrafficClass], lanes: int) -> None:
        self._channel = channel
        self._class_count = len(classes)
        priorities = {number: each.priority for number, each in enumerate([*classes] * lanes, DATA_CLASS)}
        # These three are by the number of a queue, of which each class has one in each lane.
        self._outranked_by = {
            number: [other for other in priorities if priorities[other] < priority]
            for number, priority in priorities.items()
        }
        self._passed_over_since: dict[int, int] = {}
        self._longest: dict[int, Starvation] = {}

    def on_served(self, served: int, queued_bytes: Sequence[int], held_back: int, now: int) -> None:
        """A class that flow control holds back could not have sent anyway, so that time does not count."""
        self._passed_over_since.pop(served, None)
        for number in self._outranked_by.get(served, ()):
            if not queued_bytes[number] or held_back & class_bit(number):
                self._passed_over_since.pop(number, None)
                continue
            time = now - self._passed_over_since.setdefault(number, now)
            if time and (number not in self._longest or time > self._longest[number].time):
                self._longest[number] = Starvation(
                    self._channel, self._class_of(number), self._class_of(served), time
                )

    def _class_of(self, number: int) -> int:
        return DATA_CLASS + (number - DATA_CLASS) % self._class_count

    def read(self) -> list[Starvation]:
        return [self._longest[number] for number in sorted(self._longest)]
