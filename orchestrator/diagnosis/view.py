"""An observation, arranged for the rules."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec.structs import asdict, replace

from fabriclab.model.channels import cable_of, channel_count, reverse_of, sending_end_of
from fabriclab.model.readings import PortReading
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.results.observation import Cable, Life, News, Observation
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind

# A restarted device's readings are added to those of its earlier lives, except that a gauge keeps its latest
# value and a peak its highest.
_GAUGES = ("channel", "rate", "delay", "queue_bytes", "is_dark", "pause_above")
_PEAKS = ("longest_gap", "most_delay", "peak_queue", "peak_ingress")


class View:
    """Devices are known by their names here, as they are to an operator."""

    def __init__(self, observation: Observation) -> None:
        self.plan = observation.plan
        self.time = observation.time
        # The longest base RTT of the fabric.
        self.rtt_ps = observation.plan.round_trip
        self.news = observation.news
        self.absent = set(observation.absent)
        self.members = set(observation.members)
        self.lives: dict[str, list[Life]] = defaultdict(list)
        # For each channel, the port that sends on it, over all the lives of its device.
        self.ports = [PortReading(channel) for channel in range(channel_count(len(self.plan.cables)))]
        for life in observation.lives:
            self.lives[life.name].append(life)
            for port in life.reading.ports:
                self.ports[port.channel] = _merged(self.ports[port.channel], port)
        self.has_died = {life.name for life in observation.lives if life.has_died} | self.absent
        self.channels_from: dict[str, list[int]] = defaultdict(list)
        for channel in range(len(self.ports)):
            self.channels_from[self.sender(channel)].append(channel)

    def cable(self, channel: int) -> Cable:
        return self.plan.cables[cable_of(channel)]

    def far_port(self, channel: int) -> PortReading:
        """The port at the end where this channel arrives."""
        return self.ports[reverse_of(channel)]

    def cables_in_use(self) -> set[int]:
        return {cable_of(port.channel) for port in self.ports if port.sent_bytes}

    def sender(self, channel: int) -> str:
        return self.cable(channel).ends[sending_end_of(channel)]

    def receiver(self, channel: int) -> str:
        return self.sender(reverse_of(channel))

    def cable_name(self, channel: int) -> str:
        return self.cable(channel).name

    def direction(self, channel: int) -> str:
        return f"{self.sender(channel)}->{self.receiver(channel)}"

    def planned_rate(self, channel: int) -> int:
        return self.cable(channel).rates[sending_end_of(channel)]

    def planned_delay(self, channel: int) -> int:
        return self.cable(channel).delays[sending_end_of(channel)]

    def is_nic(self, name: str) -> bool:
        return name not in self.plan.switches

    def kind_of_cable(self, channel: int) -> tuple[str | None, ...]:
        """Cables of one kind join devices whose names differ only in their numbers."""
        cable = self.cable(channel)
        return cable.role, *sorted(re.sub(r"\d+", "", end) for end in cable.ends)

    def told(self, kind: EventKind | BringUpKind) -> list[News]:
        """The manager's news of this kind."""
        return [news for news in self.news if news.event == kind]


def _merged(earlier: PortReading, later: PortReading) -> PortReading:
    if not earlier.rate:
        # That is the empty reading with which each channel starts.
        return later
    before = asdict(earlier)
    after = asdict(later)
    sums = {key: before[key] + after[key] for key in after if key not in _GAUGES}
    sums |= {key: max(before[key], after[key]) for key in _PEAKS}
    sums["least_rate"] = min(filter(None, (earlier.least_rate, later.least_rate)), default=0)
    return replace(later, **sums)
