"""Single points of failure: each switch or cable whose loss leaves two xPUs with no path.

NICs do not forward, so these are not the cut vertices and bridges of the whole graph. Two xPUs are joined
by a cable of their own, or by an island of switches that both are cabled to. Sets of xPUs are bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.cabling import cables_of, homes_of, lowest

_Pair = tuple[int, int]


@dataclass(frozen=True)
class WeakPoint:
    kind: str
    name: str
    # One of the pairs of xPUs that its loss parts.
    parts: _Pair


def weak_points_of(wiring: Wiring) -> Iterator[WeakPoint]:
    """A router, like a NIC, is part of its xPU, and so is not listed."""
    islands = _Islands(wiring)
    homes = set(homes_of(wiring))
    for switch in wiring.switches:
        if switch not in homes and (pair := islands.without_switch(switch)):
            yield WeakPoint("switch", wiring.names[switch], pair)
    for cable in cables_of(wiring):
        first, second = sorted(wiring.ends(cable))
        if len(wiring.neighbours[first][second]) == 1 and (pair := islands.without_cable(first, second)):
            yield WeakPoint("cable", wiring.cable_name(cable), pair)


class _Islands:
    def __init__(self, wiring: Wiring) -> None:
        self._xpus = wiring.xpus
        self._near = wiring.neighbours
        self._everyone = (1 << wiring.xpus) - 1
        self._graph: nx.Graph[int] = nx.Graph()
        self._graph.add_nodes_from(wiring.switches)
        self._graph.add_edges_from(
            (switch, far) for switch in wiring.switches for far in self._near[switch] if far > switch
        )
        self._islands = list(nx.connected_components(self._graph))
        self._island_of = {each: number for number, island in enumerate(self._islands) for each in island}
        self._members = [_bits(self._nics_on(island)) for island in self._islands]
        self._whole = {number for number, members in enumerate(self._members) if members == self._everyone}
        # By NIC: how many switches of each island it is cabled to.
        self._footholds = [
            Counter(self._island_of[far] for far in near if far >= self._xpus)
            for near in self._near[: self._xpus]
        ]
        self._joints = set(nx.articulation_points(self._graph))
        self._bridges = set[object](nx.bridges(self._graph))

    def without_switch(self, switch: int) -> _Pair | None:
        island = self._island_of[switch]
        if self._has_stand_in(island):
            return None
        cut = [(switch, far) for far in self._graph[switch]]
        return self._parted(island, self._broken_off(cut) if switch in self._joints else [{switch}], switch)

    def without_cable(self, first: int, second: int) -> _Pair | None:
        """The lower address comes first."""
        if second < self._xpus:
            return None if self._footholds[first].keys() & self._footholds[second].keys() else (first, second)
        island = self._island_of[second]
        if self._has_stand_in(island):
            return None
        if first < self._xpus:
            return self._stranded(first, island, 0) if self._footholds[first][island] == 1 else None
        if self._bridges.isdisjoint([(first, second), (second, first)]):
            return None
        return self._parted(island, self._broken_off([(first, second)]))

    def _has_stand_in(self, island: int) -> bool:
        return len(self._whole) > (island in self._whole)

    def _broken_off(self, cut: list[_Pair]) -> list[set[int]]:
        """The pieces that these edges hold together, but for the largest."""
        self._graph.remove_edges_from(cut)
        pieces: list[set[int]] = []
        # Far ends first, so that a dead switch, which is a piece by itself, is never taken as the largest.
        for end in [*(far for _, far in cut), cut[0][0]]:
            if not any(end in piece for piece in pieces):
                pieces.append(set(nx.node_connected_component(self._graph, end)))
        self._graph.add_edges_from(cut)
        pieces.remove(max(pieces, key=len))
        return pieces

    def _parted(self, island: int, pieces: list[set[int]], dead: int | None = None) -> _Pair | None:
        """Of any two xPUs that are parted, one is cabled to these pieces, so only those are looked at."""
        within: dict[int, int] = {}
        lost: Counter[int] = Counter()
        for piece in pieces:
            nics = self._nics_on(piece)
            lost.update(nics)
            members = 0 if dead in piece else _bits(nics)
            for nic in nics:
                within[nic] = within.get(nic, 0) | members
        gone = {nic for nic, count in lost.items() if count == self._footholds[nic][island]}
        rest = self._members[island] & ~_bits(list(gone))
        for nic in sorted(within):
            if pair := self._stranded(nic, island, within[nic] | (0 if nic in gone else rest)):
                return pair
        return None

    def _stranded(self, nic: int, island: int, within: int) -> _Pair | None:
        """`within` is whom the NIC still reaches through that island."""
        reached = within | _bits([nic, *(far for far in self._near[nic] if far < self._xpus)])
        for other in self._footholds[nic]:
            if other != island:
                reached |= self._members[other]
        return None if reached == self._everyone else (nic, lowest(self._everyone ^ reached))

    def _nics_on(self, switches: set[int]) -> list[int]:
        """Each as often as it has a switch among them."""
        return [far for switch in switches for far in self._near[switch] if far < self._xpus]


def _bits(xpus: list[int]) -> int:
    bits = 0
    for xpu in xpus:
        bits |= 1 << xpu
    return bits
