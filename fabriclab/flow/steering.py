"""The paths that connections use: those that the routes give them, less those that they have left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.flow.connections import Connections, Legs, Paths
from fabriclab.flow.network import FlowNetwork
from fabriclab.flow.port_groups import PortGroups
from fabriclab.flow.segments import Segments
from fabriclab.flow.spraying import Sprayer
from fabriclab.flow.walking import Walker
from fabriclab.numerics.dtypes import Array


class _PathFinder:
    """Finds paths under one set of routes."""

    def __init__(
        self, network: FlowNetwork, segments: Segments, groups: PortGroups, known: Connections
    ) -> None:
        self.groups = groups
        self.sprayer = Sprayer(network, segments, groups)
        self.walker = Walker(network, segments, groups, known)


# Those of one network, by whether they spray and by the cables that they avoid.
Finders = dict[tuple[bool, tuple[int, ...]], _PathFinder]


class KeptPaths(NamedTuple):
    """The finders of a network as it was planned, for a state in which its trunks still are."""

    finders: Finders
    # The addresses that have lost a cable. Only switches forward, so paths between the others are as planned.
    touched: Sequence[int]


class Steering:
    """For one state of the fabric."""

    def __init__(
        self,
        network: FlowNetwork,
        segments: Segments,
        connections: Connections,
        kept: Mapping[int, KeptPaths],
    ) -> None:
        """`kept` is by network."""
        self._network = network
        self._segments = segments
        self._connections = connections
        self._finders: list[Finders] = [{} for _ in network.wiring.network_ids]
        # By network, the finders for legs between untouched addresses, if other legs need new ones.
        self._planned: dict[int, Finders] = {}
        self._is_as_planned = np.zeros(len(network.network_of), bool)
        for number, (finders, touched) in kept.items():
            if not touched:
                self._finders[number] = finders
            # Where marks steer, one lost cable changes how all paths are weighted.
            elif not network.rates_that_marks_reveal(number, network.routings[number]):
                self._planned[number] = finders
                self._is_as_planned[network.network_of == number] = True
                self._is_as_planned[touched] = False

    def paths(self, legs: Legs) -> Paths:
        """A NIC loops back what is for itself, so such a leg crosses only the host link."""
        network = self._network
        count = len(legs.sources)
        is_loop = legs.sources == legs.targets
        paths = Paths(
            rows=np.empty(0),
            latencies=np.zeros(count),
            byte_times=np.zeros(count),
            is_broken=~is_loop,
            is_paused=np.zeros(count, bool),
            first_channels=np.zeros(count, np.int64),
        )
        loops = np.flatnonzero(is_loop)
        host_channels = (network.from_host[legs.sources[loops]], network.to_host[legs.sources[loops]])
        parts = [(loops, np.array([self._segments.of_channels(each, 1) for each in host_channels]).T)]
        is_sprayed = self._connections.terms["is_sprayed"][legs.kinds]
        networks = network.network_of[legs.sources]
        is_kept = self._is_as_planned[legs.sources] & self._is_as_planned[legs.targets]
        for number in network.wiring.network_ids:
            for sprays in (True, False):
                is_chosen = (networks == number) & (is_sprayed == sprays) & ~is_loop
                for kept in (False, True) if number in self._planned else (False,):
                    chosen = np.flatnonzero(is_chosen & (is_kept == kept))
                    if len(chosen):
                        parts += self._find(
                            paths, chosen, legs.only(chosen), number, sprays=sprays, kept=kept
                        )
        return paths._replace(rows=self._segments.overlaid(count, parts))

    def _find(
        self, paths: Paths, places: Array, legs: Legs, network: int, *, sprays: bool, kept: bool
    ) -> list[tuple[Array, Array]]:
        """Fills in `paths` at these places, and gives the places and rows of the legs that have a route."""
        finder = self._finder(network, sprays=sprays, kept=kept)
        groups = finder.groups.towards(legs.sources, legs.targets)
        has_route = finder.groups.sizes(groups) > 0
        if not has_route.all():
            places = places[has_route]
            legs = legs.only(has_route)
            groups = groups[has_route]
        if not len(places):
            return []
        found = finder.sprayer.paths(legs, groups) if sprays else finder.walker.paths(legs, groups)
        if sprays:
            self._leave_late_paths(found, legs, network)
        if sprays and np.any(found.is_broken | found.is_paused):
            self._steer(found, legs, network)
        for whole, part in zip(paths[1:], found[1:], strict=True):
            whole[places] = part
        return [(places, found.rows)]

    def _leave_late_paths(self, paths: Paths, legs: Legs, network: int) -> None:
        """Frames that come later than the reordering allowance are taken for lost, so their path is left.

        A connection cannot make a detour by itself, so the other paths must store a frame no more often.
        """
        lengthened = self._network.lengthened_cables(network)
        if not lengthened:
            return
        finder = self._finder(network, sprays=True, avoided=lengthened)
        groups = finder.groups.towards(legs.sources, legs.targets)
        places = np.flatnonzero(finder.groups.sizes(groups) > 0)
        if not len(places):
            return
        others = finder.sprayer.paths(legs.only(places), groups[places])
        allowances = self._connections.terms["reorder_allowance"][legs.kinds[places]]
        is_late = paths.latencies[places] > others.latencies + allowances
        leaves = is_late & (others.byte_times <= paths.byte_times[places])
        for whole, part in zip(paths, others, strict=True):
            whole[places[leaves]] = part[leaves]

    def _steer(self, paths: Paths, legs: Legs, network: int) -> None:
        """A connection that has stopped spraying blindly keeps to those of its paths that work.

        They are the ones that the manager will leave it, unless that takes a detour, which only it can give.
        """
        steered = np.flatnonzero((paths.is_broken | paths.is_paused) & self._connections.are_steered(legs))
        if not len(steered):
            return
        legs = legs.only(steered)
        finder = self._finder(network, sprays=True, avoided=self._network.broken_cables(network))
        others = finder.sprayer.paths(legs, finder.groups.towards(legs.sources, legs.targets))
        is_no_detour = others.latencies <= paths.latencies[steered] + 1
        for whole, part in zip(paths, others, strict=True):
            whole[steered[is_no_detour]] = part[is_no_detour]

    def _finder(
        self, number: int, *, sprays: bool, avoided: Sequence[int] = (), kept: bool = False
    ) -> _PathFinder:
        finders = self._planned[number] if kept else self._finders[number]
        key = (sprays, tuple(avoided))
        if key not in finders:
            network = self._network
            routing = network.planned_routing if kept else network.routings[number]
            if avoided:
                routing = routing.avoiding(avoided)
            rates = network.rates_that_marks_reveal(number, routing) if sprays else {}
            if rates:
                routing = routing.weighed_by(rates)
            groups = PortGroups(network, routing, nics_weigh=not rates)
            finders[key] = _PathFinder(network, self._segments, groups, self._connections)
        return finders[key]
