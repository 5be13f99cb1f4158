"""The paths of a healthy fabric, and the figures from which a connection's defaults are derived.

Frames take every path with the fewest cables, and only switches forward. Where there are several such paths,
each figure is the worst of them. A search runs over the switches alone, once from each switch that is asked
about, so a device pays only for the connections that it makes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from fabriclab.core.units import NEVER


class PathFigures(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """The figures of a path, or of a part of one. The defaults are those of an empty part."""

    cables: int = 0
    # The base RTT: the time of a full frame there and an acknowledgement back, with every queue empty.
    rtt_ps: int = 0
    # The part of the RTT that does not depend on the cables' rates.
    latency: int = 0
    slowest_rate: int = NEVER
    fastest_rate: int = 0
    largest_buffer: int = 0
    trims: bool = False
    # Whether a switch on the way has several ports to choose from.
    switches_choose: bool = False
    # Whether a switch or a NIC has, so that frames may overtake each other.
    is_multipath: bool = False


class Hop(msgspec.Struct, frozen=True, array_like=True):
    """All the cables between two neighbours."""

    # The sum of the cables' usable rates, each in its slower direction.
    rate: int
    figures: PathFigures


class Crossing(NamedTuple):
    """One way through the switches: where it enters them and where it leaves them."""

    first_switch: int
    last_switch: int


@functools.lru_cache(maxsize=2**14)
def in_series(first: PathFigures, second: PathFigures) -> PathFigures:
    worse = worst_of(first, second)
    return msgspec.structs.replace(
        worse,
        cables=first.cables + second.cables,
        rtt_ps=first.rtt_ps + second.rtt_ps,
        latency=first.latency + second.latency,
    )


@functools.lru_cache(maxsize=2**14)
def worst_of(one: PathFigures, other: PathFigures) -> PathFigures:
    return PathFigures(
        cables=max(one.cables, other.cables),
        rtt_ps=max(one.rtt_ps, other.rtt_ps),
        latency=max(one.latency, other.latency),
        slowest_rate=min(one.slowest_rate, other.slowest_rate),
        fastest_rate=max(one.fastest_rate, other.fastest_rate),
        largest_buffer=max(one.largest_buffer, other.largest_buffer),
        trims=one.trims or other.trims,
        switches_choose=one.switches_choose or other.switches_choose,
        is_multipath=one.is_multipath or other.is_multipath,
    )


_NOTHING = PathFigures()
# Combined with a path's figures by `worst_of`, these record that a switch, or only a NIC, has several ports.
SWITCH_CHOICE = PathFigures(switches_choose=True, is_multipath=True)
_NIC_CHOICE = PathFigures(is_multipath=True)


class PathMap(msgspec.Struct, frozen=True, dict=True):
    # By NIC, the number of its *place*. NICs with equal cables to the same neighbours share a place, and so
    # share all their paths.
    place_of: list[int]
    # The hops from the NICs of each place, by the neighbour's address.
    access: list[dict[int, Hop]]
    # The hops between switches, by the addresses of the two.
    trunks: dict[int, dict[int, Hop]]
    # What crossing each switch adds to a path.
    switches: dict[int, PathFigures]

    def between(self, one: int, other: int) -> PathFigures:
        """The figures of the path between two addresses, in either order. With no path, `cables` is 0."""
        one, other = sorted((one, other))
        if hop := self.hops_from(one).get(other):
            return self._over_one_hop(hop, switch=other)
        ends = (self._place_or_switch(one), self._place_or_switch(other))
        if ends not in self._known_paths:
            self._known_paths[ends] = self._through_switches(one, other)
        return self._known_paths[ends]

    def worst_among(self, nics: Iterable[int]) -> PathFigures:
        """Figures that are no better than those of the path between any two of these NICs."""
        last_hops: dict[int, PathFigures] = {}
        worst = _NOTHING
        for place in {self.place_of[nic] for nic in nics}:
            if len(self.access[place]) > 1:
                worst = worst_of(worst, _NIC_CHOICE)
            for neighbour, hop in self.access[place].items():
                if neighbour in self.switches:
                    last_hops[neighbour] = worst_of(last_hops.get(neighbour, _NOTHING), hop.figures)
                else:
                    worst = worst_of(worst, hop.figures)
        for first, first_hop in last_hops.items():
            reached = self.reached_from(first)
            # Most switches look alike from here, so the set leaves few paths to add up.
            onward = {(reached[last], last_hops[last]) for last in reached if last in last_hops}
            for middle, last_hop in onward:
                worst = worst_of(worst, in_series(in_series(first_hop, middle), last_hop))
        return worst

    def hops_from(self, address: int) -> dict[int, Hop]:
        """The hops by neighbour. Those of a switch lead only to other switches."""
        return self.trunks[address] if address in self.switches else self.access[self.place_of[address]]

    def crossings(self, one: int, other: int) -> list[Crossing]:
        """Where the paths with the fewest cables between two addresses enter and leave the switches."""
        ends = (self._place_or_switch(one), self._place_or_switch(other))
        if ends not in self._known_crossings:
            self._known_crossings[ends] = self._find_crossings(one, other)
        return self._known_crossings[ends]

    def _find_crossings(self, one: int, other: int) -> list[Crossing]:
        cables = {}
        for first in self._switches_at(one):
            reached = self.reached_from(first)
            for last in self._switches_at(other):
                if last in reached:
                    cables[Crossing(first, last)] = reached[last].cables
        fewest = min(cables.values(), default=0)
        return [crossing for crossing, count in cables.items() if count == fewest]

    def reached_from(self, start: int) -> dict[int, PathFigures]:
        """Every switch that this one can reach, nearest first. The figures include both switches."""
        if start not in self._searches:
            self._searches[start] = self._search(start)
        return self._searches[start]

    def nearer_to(self, start: int, far: int) -> list[int]:
        """The neighbours of the switch `far` that are one cable nearer to the switch `start`."""
        if (start, far) not in self._known_nearer:
            reached = self.reached_from(start)
            cables = reached[far].cables
            self._known_nearer[start, far] = [
                each for each in self.trunks[far] if reached[each].cables < cables
            ]
        return self._known_nearer[start, far]

    @functools.cached_property
    def _known_nearer(self) -> dict[tuple[int, int], list[int]]:
        return {}

    @functools.cached_property
    def _searches(self) -> dict[int, dict[int, PathFigures]]:
        return {}

    @functools.cached_property
    def _known_paths(self) -> dict[tuple[int, int], PathFigures]:
        return {}

    @functools.cached_property
    def _known_crossings(self) -> dict[tuple[int, int], list[Crossing]]:
        return {}

    def _search(self, start: int) -> dict[int, PathFigures]:
        """A breadth-first search, which merges the figures of paths that are equally short."""
        reached = {start: self.switches[start]}
        frontier = [start]
        while frontier:
            further: dict[int, PathFigures] = {}
            for near in frontier:
                for far, hop in self.trunks[near].items():
                    if far in reached:
                        continue
                    path = in_series(reached[near], hop.figures)
                    if far in further:
                        path = worst_of(worst_of(path, further[far]), SWITCH_CHOICE)
                    further[far] = path
            reached.update({far: in_series(path, self.switches[far]) for far, path in further.items()})
            frontier = list(further)
        return reached

    def _over_one_hop(self, hop: Hop, switch: int) -> PathFigures:
        """An engine answers once it has heard from others, so its path counts as one through its switch."""
        if switch not in self.switches:
            return hop.figures
        return in_series(in_series(hop.figures, self.switches[switch]), hop.figures)

    def _through_switches(self, one: int, other: int) -> PathFigures:
        crossings = self.crossings(one, other)
        worst = _NOTHING
        for first, last in crossings:
            path = in_series(self._switches_at(one)[first], self.reached_from(first)[last])
            worst = worst_of(worst, in_series(path, self._switches_at(other)[last]))
        if len(crossings) > 1:
            # If no two crossings share an end, the NIC's choice of a port settles the rest of the path.
            firsts = {crossing.first_switch for crossing in crossings}
            lasts = {crossing.last_switch for crossing in crossings}
            are_separate_planes = len(firsts) == len(lasts) == len(crossings)
            worst = worst_of(worst, _NIC_CHOICE if are_separate_planes else SWITCH_CHOICE)
        return worst

    def _switches_at(self, address: int) -> dict[int, PathFigures]:
        """The switches at which this address's frames enter the fabric, each with the way there."""
        if address in self.switches:
            return {address: _NOTHING}
        return {far: hop.figures for far, hop in self.hops_from(address).items() if far in self.switches}

    def _place_or_switch(self, address: int) -> int:
        """There are no more places than NICs, so a place's number is never a switch's address."""
        return address if address in self.switches else self.place_of[address]
