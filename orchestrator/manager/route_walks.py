"""Follows the forwarding tables from one address to another, over all the paths that a frame may take."""

from __future__ import annotations

from functools import cache

from fabriclab.model.channels import cable_of
from fabriclab.model.routes import Routing
from fabriclab.model.wiring import Wiring


class RouteWalks:
    def __init__(self, wiring: Wiring, routing: Routing) -> None:
        self._wiring = wiring
        self._routing = routing
        self._channels_from = cache(wiring.channels_from)
        # Many connections share the rest of their paths.
        self.cables_between = cache(self._cables_between)
        self.differs_in = cache(self._differs_in)

    def _exits(self, address: int, destination: int) -> list[int]:
        channels = self._channels_from(address)
        return [channels[port] for port in self._routing.ports_towards(address, destination)]

    def _cables_between(self, address: int, destination: int) -> frozenset[int]:
        if address == destination:
            return frozenset()
        exits = self._exits(address, destination)
        beyond = (self.cables_between(self._wiring.receiver(each), destination) for each in exits)
        return frozenset(map(cable_of, exits)).union(*beyond)

    def _differs_in(self, other: Routing, address: int, destination: int) -> bool:
        """Whether any device on the way would choose its port otherwise under the other routes."""
        if address == destination:
            return False
        before, after = (
            (each.ports_towards(address, destination), each.weights_towards(address, destination))
            for each in (self._routing, other)
        )
        next_hops = map(self._wiring.receiver, self._exits(address, destination))
        return before != after or any(self.differs_in(other, each, destination) for each in next_hops)
