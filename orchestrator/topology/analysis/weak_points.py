"""Single points of failure: each switch or cable whose loss leaves two xPUs with no path.

NICs do not forward, so these are not the cut vertices and bridges of the whole graph. Two xPUs are joined
by a cable of their own, or by an *island*, a connected component of the switches, that both are cabled to. A
loss can harm only one island, so only the xPUs on the fragments that break off it are looked at. Sets of xPUs
are held as bitsets. Where xPUs relay for each other, `relayed_losses` judges each loss instead.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.bitsets import bitset_of, full_bitset, lowest_in
from fabriclab.orchestrator.topology.analysis.cabling import attachments_of, cables_of
from fabriclab.orchestrator.topology.analysis.relayed_losses import RelayedLosses

_Pair = tuple[int, int]


class Part(enum.StrEnum):
    SWITCH = "switch"
    CABLE = "cable"


@dataclass(frozen=True)
class WeakPoint:
    kind: Part
    name: str
    # One of the pairs of xPUs that its loss leaves with no path.
    parts: _Pair


def weak_points_of(wiring: Wiring) -> Iterator[WeakPoint]:
    """A router, like a NIC, is part of its xPU, and so is not listed."""
    islands = RelayedLosses(wiring) if wiring.has_relays else _Islands(wiring)
    routers = set(attachments_of(wiring))
    for switch in wiring.switches:
        if switch not in routers and (pair := islands.parted_without_switch(switch)):
            yield WeakPoint(Part.SWITCH, wiring.names[switch], pair)
    for cable in cables_of(wiring):
        lower, upper = sorted(wiring.ends(cable))
        has_parallel = len(wiring.neighbours[lower][upper]) > 1
        if not has_parallel and (pair := islands.parted_without_cable(lower, upper)):
            yield WeakPoint(Part.CABLE, wiring.cable_name(cable), pair)


class _Islands:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._everyone = full_bitset(wiring.xpus)
        self._graph: nx.Graph[int] = nx.Graph()
        self._graph.add_nodes_from(wiring.switches)
        self._graph.add_edges_from(
            (switch, far) for switch in wiring.switches for far in wiring.neighbours[switch] if far > switch
        )
        islands = list(nx.connected_components(self._graph))
        self._island_of = {switch: number for number, island in enumerate(islands) for switch in island}
        # By island, the xPUs that are cabled to it.
        self._members = [bitset_of(self._nics_on(island)) for island in islands]
        self._islands_with_everyone = {
            number for number, members in enumerate(self._members) if members == self._everyone
        }
        # By NIC and then by island, how many of the island's switches the NIC is cabled to.
        self._switch_counts = [
            Counter(self._island_of[far] for far in wiring.neighbours[nic] if wiring.is_switch(far))
            for nic in wiring.nics
        ]
        self._cut_vertices = set(nx.articulation_points(self._graph))
        self._bridges = set[object](nx.bridges(self._graph))

    def parted_without_switch(self, switch: int) -> _Pair | None:
        island = self._island_of[switch]
        if self._is_redundant(island):
            return None
        fragments = [{switch}]
        if switch in self._cut_vertices:
            fragments = self._fragments_without([(switch, far) for far in self._graph[switch]])
        return self._parted_pair(island, fragments, dead_switch=switch)

    def parted_without_cable(self, lower: int, upper: int) -> _Pair | None:
        """Takes the addresses of the cable's ends, the lower one first."""
        if self._wiring.is_nic(upper):
            share_an_island = self._switch_counts[lower].keys() & self._switch_counts[upper].keys()
            return None if share_an_island else (lower, upper)
        island = self._island_of[upper]
        if self._is_redundant(island):
            return None
        if self._wiring.is_nic(lower):
            is_its_only_way_in = self._switch_counts[lower][island] == 1
            return self._stranded(lower, island, still_reached=0) if is_its_only_way_in else None
        if self._bridges.isdisjoint([(lower, upper), (upper, lower)]):
            return None
        return self._parted_pair(island, self._fragments_without([(lower, upper)]))

    def _is_redundant(self, island: int) -> bool:
        """Whether another island joins all the xPUs by itself."""
        return any(other != island for other in self._islands_with_everyone)

    def _fragments_without(self, edges: list[_Pair]) -> list[set[int]]:
        """The components into which an island falls without these edges, but for the largest."""
        self._graph.remove_edges_from(edges)
        fragments: list[set[int]] = []
        # Far ends come first, so that a dead switch, which is a fragment by itself, never counts as the
        # largest.
        near_end = edges[0][0]
        for end in [*(far for _, far in edges), near_end]:
            if not any(end in fragment for fragment in fragments):
                fragments.append(set(nx.node_connected_component(self._graph, end)))
        self._graph.add_edges_from(edges)
        fragments.remove(max(fragments, key=len))
        return fragments

    def _parted_pair(
        self, island: int, fragments: list[set[int]], dead_switch: int | None = None
    ) -> _Pair | None:
        """Of any two xPUs that are parted, one is cabled to these fragments, so only those are looked at."""
        reached_in_fragments: dict[int, int] = {}
        switches_in_fragments: Counter[int] = Counter()
        for fragment in fragments:
            nics = self._nics_on(fragment)
            switches_in_fragments.update(nics)
            members = 0 if dead_switch in fragment else bitset_of(nics)
            for nic in nics:
                reached_in_fragments[nic] = reached_in_fragments.get(nic, 0) | members
        only_on_fragments = {
            nic for nic, count in switches_in_fragments.items() if count == self._switch_counts[nic][island]
        }
        on_the_rest = self._members[island] & ~bitset_of(only_on_fragments)
        for nic, still_reached in sorted(reached_in_fragments.items()):
            if nic not in only_on_fragments:
                still_reached |= on_the_rest
            if pair := self._stranded(nic, island, still_reached):
                return pair
        return None

    def _stranded(self, nic: int, island: int, still_reached: int) -> _Pair | None:
        """This NIC and an xPU that it has no path to, if it reaches only `still_reached` by that island."""
        cabled_directly = filter(self._wiring.is_nic, self._wiring.neighbours[nic])
        reached = still_reached | bitset_of([nic, *cabled_directly])
        for other in self._switch_counts[nic]:
            if other != island:
                reached |= self._members[other]
        if reached == self._everyone:
            return None
        return nic, lowest_in(self._everyone & ~reached)

    def _nics_on(self, switches: set[int]) -> list[int]:
        """The NICs that are cabled to these switches, each as often as it has one among them."""
        wiring = self._wiring
        return [far for switch in switches for far in wiring.neighbours[switch] if wiring.is_nic(far)]
