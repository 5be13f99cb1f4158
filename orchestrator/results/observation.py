"""All that an operator could see of one run: the plan, the devices' readings, and the manager's news.

It has no fault and no impairment setting. Times are picoseconds, and rates bits a second.
"""

from __future__ import annotations

from functools import cached_property

import msgspec

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channel_count
from fabriclab.model.counters import Counters
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.readings import Reading
from fabriclab.model.schedule import Schedule

VERSION = 1
# What the names of each network's NICs start with.
_NIC_PREFIXES = {NetworkId.SCALE_OUT: "nic", NetworkId.SCALE_UP: "upnic"}


class Cable(msgspec.Struct):
    """Cable c has the channels 2c, from `ends[0]`, and 2c + 1. Each pair of figures is in that order."""

    name: str
    ends: tuple[str, str]
    rates: tuple[int, int]
    delays: tuple[int, int]
    # `uplinks`, `scale_up`, `inner`, or None.
    role: str | None
    # False if bring-up left it dark.
    in_service: bool


class QosClass(msgspec.Struct):
    name: str
    priority: int


class ScaleUp(msgspec.Struct):
    """What a plan has of a second network. The figures mean the same as the plan's own."""

    round_trip: int
    frame: int
    congestion: str
    # Those of the plan's switches that are in this network.
    switches: list[str]
    # By xPU, the number of its domain.
    domain_of: list[int]


class Plan(msgspec.Struct, omit_defaults=True, dict=True):
    """The switches and cables are those of all networks. The RTT, frame and controller are scale-out's."""

    name: str
    shape: str
    xpus: int
    # The bytes that each queue of a switch holds, by the switch's name.
    switches: dict[str, int]
    cables: list[Cable]
    # Traffic class 1 is the first.
    classes: list[QosClass]
    # The longest RTT on an idle fabric.
    round_trip: int
    # The bytes of a full frame.
    frame: int
    congestion: str
    # The version of each device that states one.
    firmware: dict[str, str]
    scale_up: ScaleUp | None = None
    # The names of each server's devices, by the server's name.
    servers: dict[str, list[str]] = {}

    @property
    def networks(self) -> list[NetworkId]:
        return list(NetworkId) if self.scale_up else [NetworkId.SCALE_OUT]

    def figures_of(self, network: NetworkId) -> Plan | ScaleUp:
        """That network's `round_trip`, `frame` and `congestion`."""
        return self.scale_up if self.scale_up and network is NetworkId.SCALE_UP else self

    @property
    def xpu_names(self) -> list[str]:
        return [f"xpu{index}" for index in range(self.xpus)]

    def nics_in(self, network: NetworkId) -> list[str]:
        """By xPU."""
        return [f"{_NIC_PREFIXES[network]}{index}" for index in range(self.xpus)]

    def nics_of(self, xpu: str) -> list[str]:
        """By network."""
        return [_NIC_PREFIXES[network] + xpu.removeprefix("xpu") for network in self.networks]

    @cached_property
    def xpu_of(self) -> dict[str, str]:
        """By the name of each NIC."""
        return {nic: xpu for xpu in self.xpu_names for nic in self.nics_of(xpu)}

    @cached_property
    def _scale_up_devices(self) -> set[str]:
        return {*self.nics_in(NetworkId.SCALE_UP), *self.scale_up.switches} if self.scale_up else set()

    def network_of(self, device: str) -> NetworkId:
        """An xPU is on both, and counts as scale-out's."""
        return NetworkId.SCALE_UP if device in self._scale_up_devices else NetworkId.SCALE_OUT

    def network_of_cable(self, cable: Cable) -> NetworkId:
        return max(map(self.network_of, cable.ends))


class Life(msgspec.Struct, omit_defaults=True):
    """One device from its start until it died or was last read. A restarted device has several."""

    name: str
    counters: Counters
    reading: Reading
    has_died: bool = False
    # Of an xPU: the start and end of its first steps.
    steps: list[tuple[int, int]] = []


class News(msgspec.Struct):
    time: int
    # As in a result's timeline.
    event: str
    what: str
    where: str


class Telemetry(msgspec.Struct):
    """The topology's keys of that name."""

    flows: list[str]
    record_bytes: int


class Observation(msgspec.Struct):
    version: int
    plan: Plan
    # The job in words, and how long it has run.
    job: str
    time: int
    # By device name, and each device's in order.
    lives: list[Life]
    # The devices that do not answer.
    absent: list[str]
    news: list[News]
    # The xPUs that have, or had, a rank.
    members: list[str]
    fidelity: Fidelity = Fidelity.FULL
    schedule: Schedule = Schedule.NATURAL
    # When the manager last stopped answering, and when it answered again unless it is still silent.
    manager_outage: tuple[int, int | None] | None = None
    # Whether the job was ended because all its ranks waited, with nothing on its way to them.
    is_deadlocked: bool = False
    # None if no flow was watched.
    telemetry: Telemetry | None = None

    def inconsistency(self) -> str | None:
        """What is wrong with a file that has the right types, but was cut or edited."""
        plan = self.plan
        readings = [life.reading for life in self.lives]
        channels_in_plan = channel_count(len(plan.cables))
        # An absurd number of xPUs must not fill the memory, and the cables cannot reach more than this.
        if plan.xpus > channels_in_plan + 1:
            return "it has more xPUs than its cables can reach"
        devices = {*plan.switches, *plan.xpu_of}
        channels = [port.channel for each in readings for port in each.ports]
        channels += [channel for each in readings for spread in each.spreads for channel in spread.channels]
        channels += [channel for each in readings if each.series for channel in each.series.ports]
        starvations = [starvation for each in readings for starvation in each.starvations]
        channels += [each.channel for each in starvations]
        classes = [each.traffic_class for one in readings for each in one.classes]
        classes += [number for each in starvations for number in (each.traffic_class, each.served_class)]
        paths = [path for each in readings for path in each.paths]
        channels += [hop.channel for path in paths for hop in path.hops]
        if any(not path.hops or path.frames <= 0 or path.payload_bytes < 0 for path in paths):
            return "a path has no hops or no frames"
        figures = [plan.xpus, plan.round_trip, plan.frame]
        figures += [plan.scale_up.round_trip, plan.scale_up.frame] if plan.scale_up else []
        figures += [rate for each in plan.cables for rate in each.rates]
        figures += [each.series.interval for each in readings if each.series]
        if not devices.issuperset(end for cable in plan.cables for end in cable.ends):
            return "a cable ends at a device that the plan lacks"
        if plan.scale_up and len(plan.scale_up.domain_of) != plan.xpus:
            return "an xPU has no domain"
        in_servers = {device for server in plan.servers.values() for device in server}
        if not in_servers <= devices.union(plan.xpu_names):
            return "a server has a device that the plan lacks"
        if any(not 0 <= channel < channels_in_plan for channel in channels):
            return "a reading is of a cable that the plan lacks"
        if any(not 0 < number <= len(plan.classes) for number in classes):
            return "a reading is of a class that the plan lacks"
        return "a size, rate or time is 0 or less" if min(figures) <= 0 or self.time < 0 else None
