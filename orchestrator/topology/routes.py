"""Forwarding tables: every port that lies on a shortest path."""

from __future__ import annotations

from fabriclab.core.settings import Routes
from fabriclab.orchestrator.topology.wiring import Wiring


class Routing:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._switch_neighbours = [[far for far in near if far >= wiring.xpus] for near in wiring.neighbours]
        sites: dict[frozenset[int], int] = {}
        around = [self._switch_neighbours[nic] for nic in range(wiring.xpus)] + [
            [each] for each in wiring.switches
        ]
        self.site_of = [sites.setdefault(frozenset(switches), len(sites)) for switches in around]
        self._nic_sites = max(self.site_of[: wiring.xpus]) + 1
        # Per site: how many more switches each switch is away from it.
        self._distances = [self._distances_to(site) for site in sites]
        # The most cables on a path that is used.
        self.longest_path = 1
        self.tables = [self._table(address) for address in range(len(wiring.names))]

    @property
    def has_several_paths(self) -> bool:
        return any(
            len(ports) > 1
            for each in self.tables
            for ports in (*each.direct.values(), *each.by_site[: self._nic_sites])
        )

    def _distances_to(self, site: frozenset[int]) -> dict[int, int]:
        distances, frontier = dict.fromkeys(site, 0), list(site)
        for switch in frontier:
            for far in self._switch_neighbours[switch]:
                if far not in distances:
                    distances[far] = distances[switch] + 1
                    frontier.append(far)
        return distances

    def _table(self, address: int) -> Routes:
        direct, port = {}, 0
        for far, channels in self._wiring.neighbours[address].items():
            direct[far] = tuple(range(port, port + len(channels)))
            port += len(channels)
        by_site = []
        for site, distances in enumerate(self._distances):
            ways = {far: distances[far] for far in self._switch_neighbours[address] if far in distances}
            nearest = min(ways.values(), default=-1)
            by_site.append(tuple(port for far, way in ways.items() if way == nearest for port in direct[far]))
            if address < self._wiring.xpus and site < self._nic_sites:
                self.longest_path = max(self.longest_path, nearest + 2)
        return Routes(direct, by_site)
