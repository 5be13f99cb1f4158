"""An observation, arranged for the rules."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec.structs import asdict, replace

from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.results.observation import Life, News, Observation

_GAUGES = ("channel", "rate", "delay", "queue_bytes", "is_dark", "pause_above")
_PEAKS = ("longest_gap", "most_delay", "peak_queue", "peak_ingress")


class View:
    def __init__(self, observation: Observation) -> None:
        self.plan = observation.plan
        self.time = observation.time
        self.news = observation.news
        self.absent = set(observation.absent)
        self.members = set(observation.members)
        self.lives: dict[str, list[Life]] = defaultdict(list)
        # By channel, over all lives of the device that sends on it.
        self.ports = [PortReading(channel) for channel in range(2 * len(self.plan.cables))]
        for life in observation.lives:
            self.lives[life.name].append(life)
            for port in life.reading.ports:
                self.ports[port.channel] = _merged(self.ports[port.channel], port)
        self.has_died = {life.name for life in observation.lives if life.has_died} | self.absent
        self.channels_from: dict[str, list[int]] = defaultdict(list)
        for channel in range(len(self.ports)):
            self.channels_from[self.sender(channel)].append(channel)

    def sender(self, channel: int) -> str:
        return self.plan.cables[channel >> 1].ends[channel & 1]

    def receiver(self, channel: int) -> str:
        return self.sender(channel ^ 1)

    def cable_name(self, channel: int) -> str:
        return self.plan.cables[channel >> 1].name

    def direction(self, channel: int) -> str:
        return f"{self.sender(channel)}->{self.receiver(channel)}"

    def planned_rate(self, channel: int) -> int:
        return self.plan.cables[channel >> 1].rates[channel & 1]

    def is_nic(self, name: str) -> bool:
        return name not in self.plan.switches

    def kind_of_cable(self, channel: int) -> tuple[str | None, ...]:
        """Cables of one kind join devices whose names differ only in their numbers."""
        cable = self.plan.cables[channel >> 1]
        return cable.role, *sorted(re.sub(r"\d+", "", end) for end in cable.ends)

    def told(self, *events: str) -> list[News]:
        return [each for each in self.news if each.event in events]


def _merged(earlier: PortReading, later: PortReading) -> PortReading:
    if not earlier.rate:
        return later
    before = asdict(earlier)
    after = asdict(later)
    sums = {key: before[key] + after[key] for key in after if key not in _GAUGES}
    sums |= {key: max(before[key], after[key]) for key in _PEAKS}
    sums["least_rate"] = min(filter(None, (earlier.least_rate, later.least_rate)), default=0)
    return replace(later, **sums)
