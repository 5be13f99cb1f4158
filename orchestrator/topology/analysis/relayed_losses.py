"""Which xPUs one loss parts, in a fabric whose xPUs relay for each other.

The verdict is that of `Reach`, which has the rules that a run follows. Asking it about each cable of a large
cluster would take hours, so most losses are settled without it. Some leave every direct path in place. Others
are the same as an earlier one but for the numbering of the xPUs, as are the cables of one rail.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx

from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.bitsets import bitset_of
from fabriclab.orchestrator.topology.analysis.cabling import domains_of

_Pair = tuple[int, int]
# An island by its own number, or, if it lies inside one domain, by a negative one that counts within that.
_Label = int
# The labels of the islands that an xPU is cabled to. Two xPUs of a domain with the same can swap places.
_Cabling = tuple[_Label, ...]


class _Place(NamedTuple):
    """Names an xPU so that it stands for its like under any loss of the same pattern."""

    kind: int
    # Among the domains of that kind, of which those that the loss touches come first.
    domain: int
    # Among the xPUs of that domain, in the order of their cabling.
    member: int


class RelayedLosses:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        graph: nx.Graph[int] = nx.Graph()
        graph.add_nodes_from(wiring.switches)
        graph.add_edges_from(
            (switch, far) for switch in wiring.switches for far in wiring.neighbours[switch] if far > switch
        )
        self._cut_vertices = set(nx.articulation_points(graph))
        self._bridges = set[object](nx.bridges(graph))
        islands = nx.connected_components(graph)
        self._island_of = {switch: number for number, island in enumerate(islands) for switch in island}
        # By xPU and then by island, how many of the island's switches the xPU is cabled to.
        self._switch_counts: list[Counter[int]] = [Counter() for _ in range(wiring.xpus)]
        self._members: dict[int, set[int]] = {}
        for switch, island in self._island_of.items():
            for xpu in self._xpus_on(switch):
                self._switch_counts[xpu][island] += 1
                self._members.setdefault(island, set()).add(xpu)
        self._needed_islands = set(self._islands_that_no_other_covers())

        self._domains = domains_of(wiring)
        self._domain_of = {xpu: number for number, xpus in enumerate(self._domains) for xpu in xpus}
        self._labels = self._label_islands()
        self._kind_of = self._kinds_of_domains()
        self._verdicts: dict[object, list[_Place]] = {}

    def parted_without_switch(self, switch: int) -> _Pair | None:
        island = self._island_of[switch]
        if island not in self._needed_islands:
            return None
        dead = self._wiring.channels_from(switch)
        if switch in self._cut_vertices:
            return Reach(self._wiring, dead).stranded_pair()
        return self._parted_off_island(island, self._xpus_on(switch), dead)

    def parted_without_cable(self, lower: int, upper: int) -> _Pair | None:
        """Takes the addresses of the cable's ends, the lower one first."""
        wiring = self._wiring
        dead = wiring.neighbours[lower][upper]
        if wiring.is_nic(upper):
            one, other = (self._switch_counts[wiring.xpu_of(nic)] for nic in (lower, upper))
            return None if one.keys() & other.keys() else Reach(wiring, dead).stranded_pair()
        island = self._island_of[upper]
        if island not in self._needed_islands:
            return None
        if wiring.is_nic(lower):
            return self._parted_off_island(island, [wiring.xpu_of(lower)], dead)
        if self._bridges.isdisjoint([(lower, upper), (upper, lower)]):
            return None
        return Reach(wiring, dead).stranded_pair()

    def _parted_off_island(self, island: int, xpus: list[int], dead: list[int]) -> _Pair | None:
        """For a loss that leaves the island in one piece, and takes one of its switches from these xPUs."""
        cut_off = {xpu for xpu in xpus if self._switch_counts[xpu][island] == 1}
        if not cut_off:
            return None
        cablings: dict[int, list[_Cabling]] = {}
        for xpu in sorted(cut_off, key=self._cabling):
            cablings.setdefault(self._domain_of[xpu], []).append(self._cabling(xpu))
        patterns = {domain: (self._kind_of[domain], *each) for domain, each in cablings.items()}
        touched = sorted(patterns, key=patterns.__getitem__)
        pattern = (self._labels[island], *(patterns[domain] for domain in touched))

        def domains_of_kind(kind: int) -> Iterator[int]:
            untouched = (domain for domain in range(len(self._domains)) if domain not in patterns)
            return (each for each in itertools.chain(touched, untouched) if self._kind_of[each] == kind)

        def members_of(domain: int) -> list[int]:
            return sorted(self._domains[domain], key=lambda xpu: (self._cabling(xpu), xpu in cut_off))

        def place_of(xpu: int) -> _Place:
            domain = self._domain_of[xpu]
            kind = self._kind_of[domain]
            return _Place(kind, list(domains_of_kind(kind)).index(domain), members_of(domain).index(xpu))

        def xpu_at(place: _Place) -> int:
            domain = next(itertools.islice(domains_of_kind(place.kind), place.domain, None))
            return members_of(domain)[place.member]

        if pattern not in self._verdicts:
            self._verdicts[pattern] = list(map(place_of, Reach(self._wiring, dead).stranded_pair() or ()))
        if not self._verdicts[pattern]:
            return None
        first, second = map(xpu_at, self._verdicts[pattern])
        return first, second

    def _xpus_on(self, switch: int) -> list[int]:
        wiring = self._wiring
        return [wiring.xpu_of(far) for far in wiring.neighbours[switch] if wiring.is_nic(far)]

    def _islands_that_no_other_covers(self) -> Iterator[int]:
        bitsets = {island: bitset_of(xpus) for island, xpus in self._members.items()}
        for island, xpus in self._members.items():
            others = self._switch_counts[min(xpus)].keys() - {island}
            if all(bitsets[island] & ~bitsets[other] for other in others):
                yield island

    def _label_islands(self) -> dict[int, _Label]:
        labels = {}
        inside: Counter[int] = Counter()
        for island, xpus in self._members.items():
            domain, *others = {self._domain_of[xpu] for xpu in xpus}
            if others:
                labels[island] = island
            else:
                inside[domain] += 1
                labels[island] = -inside[domain]
        return labels

    def _cabling(self, xpu: int) -> _Cabling:
        wiring = self._wiring
        labels = sorted(self._labels[island] for island in self._switch_counts[xpu])
        # Nothing is like an xPU that has a cable straight to another, so it gets a label that no island has.
        if any(wiring.is_nic(far) for nic in wiring.nics_of(xpu) for far in wiring.neighbours[nic]):
            labels.append(len(wiring.switches) + xpu)
        return tuple(labels)

    def _kinds_of_domains(self) -> list[int]:
        """By domain, a number that it shares with those that are cabled like it."""
        kinds: dict[tuple[_Cabling, ...], int] = {}
        cablings = (tuple(sorted(map(self._cabling, xpus))) for xpus in self._domains)
        return [kinds.setdefault(each, len(kinds)) for each in cablings]
