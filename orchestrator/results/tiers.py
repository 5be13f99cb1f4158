"""A run's links by tier, with how busy each was, and the tier that limited it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from fabriclab.core.units import SECOND
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.model.wiring import CableRole
from fabriclab.orchestrator.results.observation import Cable, Observation, Plan

HOST_LINKS = "host links"
SCALE_UP = "scale-up"
_TITLES = {"nic": "NIC", "tor": "ToR", "sw": "switch", "r": "router"}
# If no link was busy for this share of the run, then latency, computing or an outage set its pace.
_LIMITING_LOAD = 0.3


class Link(NamedTuple):
    # The share of the run for which its busier direction was sending.
    load: float
    name: str
    direction: str


@dataclass
class Tier:
    name: str
    # In the order of the plan.
    links: list[Link] = field(default_factory=list)
    sent_bytes: int = 0
    # How many cables its ends are from the nearest NIC. None for host links and scale-up.
    levels: tuple[int, int] | None = None

    @property
    def busiest(self) -> Link:
        return max(self.links, key=lambda link: link.load)

    @property
    def mean_load(self) -> float:
        return sum(link.load for link in self.links) / len(self.links)


class Tiers:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        plan = observation.plan
        self._level_of = _levels_in(plan)
        # The scale-out network's devices at each number of cables from a NIC, in the order of the plan.
        self.levels: list[list[str]] = [[] for _ in range(max(self._level_of.values()) + 1)]
        for name in (*plan.nics_in(NetworkId.SCALE_OUT), *plan.switches):
            if name in self._level_of:
                self.levels[self._level_of[name]].append(name)
        self.titles = [_title_of(names, level) for level, names in enumerate(self.levels)]
        # From the xPUs outwards.
        self.all = [tier for tier in (self._host_links(), *self._cables()) if tier.links]

    def describe_limit(self) -> str | None:
        """None if nothing was sent."""
        used = sorted((tier for tier in self.all if tier.sent_bytes), key=lambda tier: -tier.busiest.load)
        if not used:
            return None
        first, *others = used
        busiest = f"{first.busiest.direction} was busy for {first.busiest.load:.0%} of the run"
        if first.busiest.load < _LIMITING_LOAD:
            return f"no tier, but latency, computing or an outage; at most, {busiest} ({first.name})"
        rest = ", ".join(f"{tier.name} {tier.busiest.load:.0%}" for tier in others)
        return f"{first.name}: {busiest}" + (f"; elsewhere at most {rest}" if rest else "")

    def _share_of_the_run(self, busy_time: float) -> float:
        return min(1, busy_time / max(1, self._observation.time))

    def _host_links(self) -> Tier:
        tier = Tier(HOST_LINKS)
        busy_times: dict[str, Counter[str]] = defaultdict(Counter)
        for life in self._observation.lives:
            for each in life.reading.host_links:
                busy_times[each.link][each.direction] += each.busy_time
                tier.sent_bytes += each.sent_bytes
        for name in sorted(busy_times, key=lambda name: int(re.sub(r"\D", "", name) or 0)):
            direction, busy_time = busy_times[name].most_common(1)[0]
            tier.links.append(Link(self._share_of_the_run(busy_time), name, direction))
        return tier

    def _cables(self) -> list[Tier]:
        plan = self._observation.plan
        sent = Counter[int]()
        # A link that a fault has left slow is held against the rate that it has, and not that of the plan.
        rates: dict[int, int] = {}
        for life in self._observation.lives:
            for port in life.reading.ports:
                sent[port.channel] += port.sent_bytes
                rates[port.channel] = port.rate
        scale_up = Tier(SCALE_UP)
        by_levels: dict[tuple[int, int], Tier] = {}
        for number, cable in enumerate(plan.cables):
            tier = scale_up if _is_scale_up(plan, cable) else self._tier_of(cable, by_levels)
            there, back = channels_of(number)
            seconds_there = 8 * sent[there] / (rates.get(there) or cable.rates[0])
            seconds_back = 8 * sent[back] / (rates.get(back) or cable.rates[1])
            ends = cable.ends if seconds_there >= seconds_back else reversed(cable.ends)
            load = self._share_of_the_run(max(seconds_there, seconds_back) * SECOND)
            tier.links.append(Link(load, cable.name, "->".join(ends)))
            tier.sent_bytes += sent[there] + sent[back]
        return [scale_up, *(by_levels[levels] for levels in sorted(by_levels))]

    def _tier_of(self, cable: Cable, by_levels: dict[tuple[int, int], Tier]) -> Tier:
        top = len(self.levels) - 1
        lower, upper = sorted(self._level_of.get(end, top) for end in cable.ends)
        if (lower, upper) not in by_levels:
            name = f"{self.titles[lower]} to {self.titles[upper]}"
            by_levels[lower, upper] = Tier(name, levels=(lower, upper))
        return by_levels[lower, upper]


def _is_scale_up(plan: Plan, cable: Cable) -> bool:
    return cable.role == CableRole.SCALE_UP or plan.network_of(cable.ends[0]) is NetworkId.SCALE_UP


def _levels_in(plan: Plan) -> dict[str, int]:
    """For each device that the scale-out network's NICs reach, the fewest cables from one of them."""
    neighbours = defaultdict(list)
    for cable in plan.cables:
        if not _is_scale_up(plan, cable):
            first, second = cable.ends
            neighbours[first].append(second)
            neighbours[second].append(first)
    reached = plan.nics_in(NetworkId.SCALE_OUT)
    level_of = dict.fromkeys(reached, 0)
    # The list grows as it is walked, which makes this a breadth-first search.
    for name in reached:
        for far in neighbours[name]:
            if far not in level_of:
                level_of[far] = level_of[name] + 1
                reached.append(far)
    return level_of


def _title_of(names: list[str], level: int) -> str:
    """What the devices of a level are called, if their names differ only in their numbers."""
    stem, *others = {name.rstrip("0123456789") for name in names}
    return f"tier {level}" if others else _TITLES.get(stem, stem)
