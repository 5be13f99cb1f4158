"""Forwarding tables: every port that lies on a cheapest path. A sound cable costs 1."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping

from fabriclab.core.settings import Routes
from fabriclab.orchestrator.topology.wiring import Wiring

# The switches that an address hangs off, each with the cost of the last cable.
_Site = frozenset[tuple[int, int]]


class Routing:
    def __init__(self, wiring: Wiring, costs: Mapping[int, int] | None = None) -> None:
        """`costs` are those of the cables that are not sound."""
        self._wiring = wiring
        self._costs = costs or {}
        self._switches_around = [
            {far: self._cheapest(channels) for far, channels in near.items() if far >= wiring.xpus}
            for near in wiring.neighbours
        ]
        sites: dict[_Site, int] = {}
        around = [*self._switches_around[: wiring.xpus], *({switch: 0} for switch in wiring.switches)]
        self.site_of = [sites.setdefault(frozenset(each.items()), len(sites)) for each in around]
        self._nic_sites = max(self.site_of[: wiring.xpus]) + 1
        self._distances = [self._distances_to(site) for site in sites]
        # The most cables on a path that is used, if all are sound.
        self.longest_path = 1
        self.tables = [self._table(address) for address in range(len(wiring.names))]

    def has_choices(self, addresses: range) -> bool:
        """Whether any of these has several ports towards a NIC."""
        tables = (self.tables[address] for address in addresses)
        return any(
            len(ports) > 1
            for each in tables
            for ports in (*each.direct.values(), *each.by_site[: self._nic_sites])
        )

    def _cheapest(self, channels: list[int]) -> int:
        return min(self._costs.get(channel >> 1, 1) for channel in channels)

    def _distances_to(self, site: _Site) -> dict[int, int]:
        distances: dict[int, int] = {}
        frontier = sorted((cost, switch) for switch, cost in site)
        best = dict(site)
        while frontier:
            distance, switch = heapq.heappop(frontier)
            if distances.setdefault(switch, distance) < distance:
                continue
            for far, cost in self._switches_around[switch].items():
                if distance + cost < best.get(far, math.inf):
                    best[far] = distance + cost
                    heapq.heappush(frontier, (distance + cost, far))
        return distances

    def _table(self, address: int) -> Routes:
        neighbours, ports, costs, first = self._wiring.neighbours[address], {}, {}, 0
        for far, channels in neighbours.items():
            costs[far] = self._cheapest(channels)
            ports[far] = tuple(
                port
                for port, channel in enumerate(channels, first)
                if self._cheapest([channel]) == costs[far]
            )
            first += len(channels)
        by_site, prices = [], []
        for site, distances in enumerate(self._distances):
            ways = {
                far: cost + distances[far]
                for far, cost in self._switches_around[address].items()
                if far in distances
            }
            prices.append(min(ways.values(), default=math.inf))
            by_site.append(
                tuple(port for far, way in ways.items() if way == prices[-1] for port in ports[far])
            )
            if ways and address < self._wiring.xpus and site < self._nic_sites:
                self.longest_path = max(self.longest_path, min(ways.values()))
        direct = {far: ports[far] for far in neighbours if costs[far] <= prices[self.site_of[far]]}
        return Routes(direct, by_site)
