"""An observation, arranged for the rules."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec.structs import asdict, replace

from fabriclab.core.units import wire_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of, channel_count, reverse_of, sending_end_of
from fabriclab.model.readings import PortReading, summed_histograms
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.results.observation import Cable, Life, News, Observation
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind

# A restarted device's readings are added to those of its earlier lives, except that a gauge keeps its latest
# value, a peak its highest and a low its lowest.
_GAUGES = ("channel", "fec", "rate", "delay", "queue_bytes", "is_dark", "pause_above")
_PEAKS = ("longest_gap", "most_delay", "peak_queue", "peak_ingress", "headroom", "headroom_needed")
_LOWS = ("least_rate", "least_overflow")


class View:
    """Devices are known by their names here, as they are to an operator.

    In the view of one network, the other's NICs and switches have no lives, and its ports look idle. So a
    rule that compares a port or a NIC with the rest compares it only with those of its own network.
    """

    def __init__(self, observation: Observation, network: NetworkId | None = None) -> None:
        self.plan = observation.plan
        self._network = network
        self.time = observation.time
        # The longest base RTT, and the bytes of a full frame. The whole fabric's view has scale-out's.
        figures = self.plan.figures_of(network or NetworkId.SCALE_OUT)
        self.rtt_ps = figures.round_trip
        self.frame = figures.frame
        self.news = observation.news
        self.manager_outage = observation.manager_outage
        self.is_deadlocked = observation.is_deadlocked
        self.absent = set(observation.absent)
        self.members = set(observation.members)
        self.lives: dict[str, list[Life]] = defaultdict(list)
        # For each channel, the port that sends on it, over all the lives of its device.
        self.ports = [PortReading(channel) for channel in range(channel_count(len(self.plan.cables)))]
        for life in observation.lives:
            if self.has(life.name):
                self.lives[life.name].append(life)
            for port in life.reading.ports:
                if network is None or self.plan.network_of_cable(self.cable(port.channel)) is network:
                    self.ports[port.channel] = _merged(self.ports[port.channel], port)
        self.has_died = {life.name for life in observation.lives if life.has_died} | self.absent
        self.channels_from: dict[str, list[int]] = defaultdict(list)
        for channel in range(len(self.ports)):
            self.channels_from[self.sender(channel)].append(channel)

    def has(self, device: str) -> bool:
        """Whether that device is in this view. An xPU is in every one."""
        is_xpu = device not in self.plan.switches and device not in self.plan.xpu_of
        return is_xpu or self._network in (None, self.plan.network_of(device))

    def cable(self, channel: int) -> Cable:
        return self.plan.cables[cable_of(channel)]

    def far_port(self, channel: int) -> PortReading:
        """The port at the end where this channel arrives."""
        return self.ports[reverse_of(channel)]

    def cables_in_use(self) -> set[int]:
        return {cable_of(port.channel) for port in self.ports if port.sent_bytes}

    def cables_at(self, device: str) -> set[int]:
        return set(map(cable_of, self.channels_from[device]))

    def channels_to(self, device: str) -> list[int]:
        return [reverse_of(channel) for channel in self.channels_from[device]]

    def busy_time(self, channel: int) -> int:
        """How long the bytes that it has sent take at its planned rate."""
        return wire_time(self.ports[channel].sent_bytes, self.planned_rate(channel))

    def nic_beside(self, nic: str, xpu: int) -> str:
        """The NIC of the xPU with that number in this NIC's network."""
        return self.plan.nics_of(f"xpu{xpu}")[self.plan.network_of(nic)]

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
        return name in self.plan.xpu_of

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
    sums |= {key: min(filter(None, (before[key], after[key])), default=0) for key in _LOWS}
    sums["fec_histogram"] = summed_histograms(earlier.fec_histogram, later.fec_histogram)
    return replace(later, **sums)
