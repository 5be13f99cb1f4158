"""Computes the forwarding tables: for each destination, the ECMP group of all ports on a cheapest path.

Only switches forward. A table with an entry for each address would grow with the square of the fabric, so
addresses are grouped into *sites*: those that hang off the same switches, at the same costs, are reached by
the same ports from everywhere else. Dijkstra's search then runs once for each site, over the switches alone.
Under weighted paths, the addresses of a site must also hang off their switches at the same rates.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import NEVER
from fabriclab.model.channels import cable_of, reverse_of
from fabriclab.model.path_weights import Capacities, Exit, as_switches_see, is_uneven
from fabriclab.model.route_costs import DOWN_COST, HEALTHY_COST
from fabriclab.model.settings import Routes
from fabriclab.model.wiring import Wiring

_MAX_ROUTES = 10_000_000
# The switches that an address hangs off, each with the cost of the last cable.
_Site = frozenset[tuple[int, int]]


class Routing:
    """A route is worked out when it is first asked for, so a run of flows pays only for those it uses."""

    def __init__(
        self, wiring: Wiring, costs: Mapping[int, int] | None = None, rates: Mapping[int, int] | None = None
    ) -> None:
        """`costs` has each cable that is not healthy, and `rates` each channel whose paths are weighted."""
        self._wiring = wiring
        self._costs = costs or {}
        self._rates = rates or {}
        # For each address, the cost of reaching each switch that it is cabled to.
        self._adjacent_switches = [
            {far: self._least_cost(channels) for far, channels in neighbours.items() if wiring.is_switch(far)}
            for neighbours in wiring.neighbours
        ]
        numbers: dict[tuple[_Site, _Site], int] = {}
        addresses = range(len(wiring.names))
        kinds = ((self._site(address), self._last_hops(address)) for address in addresses)
        self.site_of = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._sites = [dict(site) for site, _ in numbers]
        self._last_hops_by_site = [dict(last_hops) for _, last_hops in numbers]
        self._distances: dict[int, dict[int, int]] = {}
        self._ports_to: dict[int, dict[int, tuple[int, ...]]] = {}
        self._capacities: dict[int, tuple[Capacities, Capacities]] = {}
        self._exits_by_port: dict[int, list[Exit]] = {}
        self._ways_on: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {}

    def avoiding(self, cables: Iterable[int]) -> Routing:
        """The routes that there would be if these cables were known to be down too."""
        costs = {**self._costs, **dict.fromkeys(cables, DOWN_COST)}
        return self if costs == self._costs else Routing(self._wiring, costs, self._rates)

    def under(self, costs: Mapping[int, int], rates: Mapping[int, int]) -> Routing:
        """The routes under other costs and rates. If they are in fact the same, nothing is redone."""
        is_same = (costs, rates) == (self._costs, self._rates)
        return self if is_same else Routing(self._wiring, costs, rates)

    def weighed_by(self, rates: Mapping[int, int]) -> Routing:
        """The same routes, with paths weighted by these rates."""
        return Routing(self._wiring, self._costs, rates)

    @property
    def avoids_cables(self) -> bool:
        return bool(self._costs)

    @cached_property
    def tables(self) -> list[Routes]:
        """By address, with an entry for every site."""
        tables = [self._table(address) for address in range(len(self._wiring.names))]
        return [self._with_weights(address, table) for address, table in enumerate(tables)]

    @property
    def is_multipath(self) -> bool:
        """Whether any NIC or switch has several ports towards a neighbour or a NIC."""
        # NICs come first among addresses, so their sites have the first numbers.
        nic_sites = max(self.site_of[nic] for nic in self._wiring.nics) + 1
        return any(
            len(ports) > 1
            for table in self.tables
            for ports in (*table.direct.values(), *table.by_site[:nic_sites])
        )

    def ports_towards(self, address: int, destination: int) -> tuple[int, ...]:
        """What `tables` would say."""
        if self._is_direct(address, destination):
            return self._cheapest_ports(address)[destination]
        return self.ports_to_site(address, self.site_of[destination])

    def weights_towards(self, address: int, destination: int) -> tuple[int, ...]:
        """One for each of `ports_towards`, or none if those are all alike."""
        if not self._is_weighted(address):
            return ()
        if self._is_direct(address, destination):
            return self._direct_weights(address, destination)
        return self.weights_to_site(address, self.site_of[destination])

    def weights_to_site(self, address: int, site: int) -> tuple[int, ...]:
        if not (self._last_hops_by_site[site] and self._is_weighted(address)):
            return ()
        group = self._exits(address, self.ports_to_site(address, site))
        if len(group) < 2:
            return ()
        for_nics, for_switches = self._capacities_to(site)
        weights = (for_switches if self._wiring.is_switch(address) else for_nics).weights(group)
        return weights if is_uneven(weights, group) else ()

    def ports_to_site(self, address: int, site: int) -> tuple[int, ...]:
        _, ports = self._way_on(address, site)
        return ports

    def is_exit(self, switch: int, site: int) -> bool:
        """Whether this switch is the site, or reaches its addresses over their own cables."""
        return self._sites[site].get(switch) == self.distances_to(site)[switch]

    def _is_direct(self, address: int, destination: int) -> bool:
        channels = self._wiring.neighbours[address].get(destination)
        if not channels:
            return False
        cost, _ = self._way_on(address, self.site_of[destination])
        return self._least_cost(channels) <= cost

    def _way_on(self, address: int, site: int) -> tuple[float, tuple[int, ...]]:
        if (address, site) not in self._ways_on:
            self._ways_on[address, site] = self._cheapest_way(address, self.distances_to(site))
        return self._ways_on[address, site]

    def _site(self, address: int) -> _Site:
        if self._wiring.is_switch(address):
            return frozenset([(address, 0)])
        return frozenset(self._adjacent_switches[address].items())

    def _last_hops(self, address: int) -> _Site:
        """Under weighted paths: the switches at which paths to this address end, each with its rate to it."""
        neighbours = self._wiring.neighbours[address]
        if not self._is_weighted(address):
            return frozenset()
        if self._wiring.is_switch(address):
            return frozenset([(address, NEVER)])
        last_hops = []
        for switch, least in self._adjacent_switches[address].items():
            healthiest = [channel for channel in neighbours[switch] if self._cost(channel) == least]
            last_hops.append((switch, sum(self._rates[reverse_of(channel)] for channel in healthiest)))
        return frozenset(last_hops)

    def _is_weighted(self, address: int) -> bool:
        if not self._rates:
            return False
        return any(channels[0] in self._rates for channels in self._wiring.neighbours[address].values())

    def _with_weights(self, address: int, table: Routes) -> Routes:
        if not self._is_weighted(address):
            return table
        direct = {far: self._direct_weights(address, far) for far in table.direct}
        by_site = {site: self.weights_to_site(address, site) for site in range(len(self._sites))}
        return replace(
            table,
            direct_weights={far: weights for far, weights in direct.items() if weights},
            site_weights={site: weights for site, weights in by_site.items() if weights},
        )

    def _direct_weights(self, address: int, neighbour: int) -> tuple[int, ...]:
        rates = tuple(each.rate for each in self._exits(address, self._cheapest_ports(address)[neighbour]))
        return rates if len(set(rates)) > 1 else ()

    def _exits(self, address: int, ports: tuple[int, ...]) -> list[Exit]:
        if address not in self._exits_by_port:
            wiring = self._wiring
            self._exits_by_port[address] = [
                Exit(wiring.receiver(each), self._rates[each]) for each in wiring.channels_from(address)
            ]
        return [self._exits_by_port[address][port] for port in ports]

    def _capacities_to(self, site: int) -> tuple[Capacities, Capacities]:
        """As NICs see them, and as switches do."""
        if site in self._capacities:
            return self._capacities[site]

        def exits_of(address: int) -> list[Exit]:
            return self._exits(address, self.ports_to_site(address, site))

        distances = self.distances_to(site)
        # A switch whose own last cable is bad passes frames on to another, and so ends no path.
        ends = {
            switch: rate
            for switch, rate in self._last_hops_by_site[site].items()
            if all(distances[each.far] >= distances[switch] for each in exits_of(switch))
        }
        # The search has found the switches in order of their distance.
        nearest_first = list(distances)
        self._capacities[site] = (
            Capacities(nearest_first, exits_of=exits_of, last_hops=ends),
            Capacities(nearest_first, exits_of=exits_of, last_hops=as_switches_see(ends)),
        )
        return self._capacities[site]

    def _cost(self, channel: int) -> int:
        return self._costs.get(cable_of(channel), HEALTHY_COST)

    def _least_cost(self, channels: list[int]) -> int:
        return min(map(self._cost, channels)) if self._costs else HEALTHY_COST

    def distances_to(self, site: int) -> dict[int, int]:
        """The cost of the cheapest path to this site, from each switch that has one."""
        if site not in self._distances:
            self._distances[site] = self._search(self._sites[site])
        return self._distances[site]

    def _search(self, site: dict[int, int]) -> dict[int, int]:
        distances: dict[int, int] = {}
        frontier = sorted((cost, switch) for switch, cost in site.items())
        best = dict(site)
        while frontier:
            distance, switch = heapq.heappop(frontier)
            if distances.setdefault(switch, distance) < distance:
                continue
            for far, cost in self._adjacent_switches[switch].items():
                if distance + cost < best.get(far, math.inf):
                    best[far] = distance + cost
                    heapq.heappush(frontier, (distance + cost, far))
        return distances

    def _cheapest_way(self, address: int, distances: dict[int, int]) -> tuple[float, tuple[int, ...]]:
        """The cost of the cheapest path through a neighbouring switch, and all the ports that have it."""
        cost_via = {
            switch: cost + distances[switch]
            for switch, cost in self._adjacent_switches[address].items()
            if switch in distances
        }
        least = min(cost_via.values(), default=math.inf)
        ports_to = self._cheapest_ports(address)
        return least, tuple(
            port for switch, cost in cost_via.items() if cost == least for port in ports_to[switch]
        )

    def _table(self, address: int) -> Routes:
        ways = [self._cheapest_way(address, self.distances_to(site)) for site in range(len(self._sites))]
        # A neighbour is reached over its own cables, unless they are so bad that a detour is cheaper.
        direct = {
            far: self._cheapest_ports(address)[far]
            for far, channels in self._wiring.neighbours[address].items()
            if self._least_cost(channels) <= ways[self.site_of[far]][0]
        }
        return Routes(direct, by_site=[ports for _, ports in ways])

    def _cheapest_ports(self, address: int) -> dict[int, tuple[int, ...]]:
        """By neighbour, the ports of the healthiest among the parallel cables to it."""
        if address not in self._ports_to:
            ports_to = {}
            first_port = 0
            for far, channels in self._wiring.neighbours[address].items():
                least = self._least_cost(channels)
                numbered = enumerate(channels, first_port)
                ports_to[far] = tuple(port for port, channel in numbered if self._cost(channel) == least)
                first_port += len(channels)
            self._ports_to[address] = ports_to
        return self._ports_to[address]


def require_small_tables(wiring: Wiring) -> None:
    nic_sites = len({tuple(wiring.neighbours[nic]) for nic in wiring.nics})
    entries = (nic_sites + len(wiring.switches)) * len(wiring.names)
    if entries > _MAX_ROUTES:
        raise ConfigError(
            f"this fabric needs {entries:,} routes, and a run can have {_MAX_ROUTES:,}; "
            "run a slice of it, as with --set shape.xpus=256"
        )
