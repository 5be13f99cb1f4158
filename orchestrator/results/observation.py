"""All that an operator could see of one run: the plan, the devices' readings, and the manager's news.

It has no fault and no impairment setting. Times are picoseconds, and rates bits a second.
"""

from __future__ import annotations

import msgspec

from fabriclab.model.channels import channel_count
from fabriclab.model.counters import Counters
from fabriclab.model.readings import Reading

VERSION = 1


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


class Plan(msgspec.Struct):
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

    def inconsistency(self) -> str | None:
        """What is wrong with a file that has the right types, but was cut or edited."""
        plan = self.plan
        readings = [life.reading for life in self.lives]
        channels_in_plan = channel_count(len(plan.cables))
        # An absurd number of xPUs must not fill the memory, and the cables cannot reach more than this.
        nics = min(plan.xpus, channels_in_plan + 1)
        devices = {*plan.switches, *(f"nic{index}" for index in range(nics))}
        channels = [port.channel for each in readings for port in each.ports]
        channels += [channel for each in readings for spread in each.spreads for channel in spread.channels]
        channels += [channel for each in readings if each.series for channel in each.series.ports]
        figures = [plan.xpus, plan.round_trip, plan.frame]
        figures += [rate for each in plan.cables for rate in each.rates]
        figures += [each.series.interval for each in readings if each.series]
        if not devices.issuperset(end for cable in plan.cables for end in cable.ends):
            return "a cable ends at a device that the plan lacks"
        if any(not 0 <= channel < channels_in_plan for channel in channels):
            return "a reading is of a cable that the plan lacks"
        if any(not 0 < each.traffic_class <= len(plan.classes) for one in readings for each in one.classes):
            return "a reading is of a class that the plan lacks"
        return "a size, rate or time is 0 or less" if min(figures) <= 0 or self.time < 0 else None
