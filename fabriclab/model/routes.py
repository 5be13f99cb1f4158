"""Forwarding tables: every port that lies on a cheapest path. A sound cable costs 1."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping

from fabriclab.core.errors import ConfigError
from fabriclab.model.settings import Routes
from fabriclab.model.wiring import Wiring

_MAX_ROUTES = 10_000_000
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
        neighbours = self._wiring.neighbours[address]
        ports = {}
        costs = {}
        first = 0
        for far, channels in neighbours.items():
            costs[far] = self._cheapest(channels)
            ports[far] = tuple(
                port
                for port, channel in enumerate(channels, first)
                if self._cheapest([channel]) == costs[far]
            )
            first += len(channels)
        by_site = []
        prices = []
        for distances in self._distances:
            ways = {
                far: cost + distances[far]
                for far, cost in self._switches_around[address].items()
                if far in distances
            }
            prices.append(min(ways.values(), default=math.inf))
            by_site.append(
                tuple(port for far, way in ways.items() if way == prices[-1] for port in ports[far])
            )
        direct = {far: ports[far] for far in neighbours if costs[far] <= prices[self.site_of[far]]}
        return Routes(direct, by_site)


def require_small_tables(wiring: Wiring) -> None:
    sites = len({tuple(near) for near in wiring.neighbours[: wiring.xpus]}) + len(wiring.switches)
    if (entries := sites * len(wiring.names)) > _MAX_ROUTES:
        raise ConfigError(
            f"this fabric needs {entries:,} routes, and a run can have {_MAX_ROUTES:,}; "
            "run a slice of it, as with --set shape.xpus=256"
        )
