"""The equally good ports among which a NIC or switch chooses, and the share that spraying gives each."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np

from fabriclab.flow.memo import PairMemo
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.channels import reverse_of
from fabriclab.model.routes import Routing
from fabriclab.model.settings import PathChoice
from fabriclab.numerics.dtypes import Array

# In place of a group, for where the ports depend on the address and not only on its site.
_BY_ADDRESS = -1


class Group(NamedTuple):
    channels: tuple[int, ...]
    shares: tuple[float, ...]
    # As in the forwarding table.
    weights: tuple[int, ...]


class PortGroups:
    """Those of one set of routes, in one state of the links. A group is known by its place in `groups`."""

    def __init__(self, network: FlowNetwork, routing: Routing, *, nics_weigh: bool) -> None:
        """Without `nics_weigh`, only switches go by the weights of the routes."""
        self._nics_weigh = nics_weigh
        self.routing = routing
        self.site_of = np.array(routing.site_of)
        self.groups: list[Group] = []
        self._network = network
        self._wiring = network.wiring
        self._numbers: dict[tuple[int, tuple[int, ...], tuple[int, ...]], int] = {}
        # The groups' channels and shares in turn, and where those of each start.
        self._starts = array("q", [0])
        self._channels = array("q")
        self._shares = array("d")
        self._to_site = PairMemo(self._work_out_to_site)
        self._to_address = PairMemo(self._work_out_to_address)

    def towards(self, addresses: Array, targets: Array) -> Array:
        groups = self._to_site.many(addresses, self.site_of[targets])
        near = np.flatnonzero(groups == _BY_ADDRESS)
        groups[near] = self._to_address.many(addresses[near], targets[near])
        return groups

    def to_site(self, switch: int, site: int) -> Group | None:
        """None if the site's addresses hang off this switch."""
        number = self._to_site.one(switch, site)
        return None if number == _BY_ADDRESS else self.groups[number]

    def to_address(self, address: int, target: int) -> Group:
        return self.groups[self._to_address.one(address, target)]

    def sizes(self, groups: Array) -> Array:
        starts = np.frombuffer(self._starts, np.int64)
        sizes: Array = starts[groups + 1] - starts[groups]
        return sizes

    def channels(self, groups: Array, places: Array) -> Array:
        return np.frombuffer(self._channels, np.int64)[self._entries(groups, places)]

    def shares(self, groups: Array, places: Array) -> Array:
        return np.frombuffer(self._shares, np.float64)[self._entries(groups, places)]

    def _entries(self, groups: Array, places: Array) -> Array:
        entries: Array = np.frombuffer(self._starts, np.int64)[groups] + places
        return entries

    def _work_out_to_site(self, address: int, site: int) -> int:
        wiring = self._wiring
        routing = self.routing
        if wiring.is_switch(address):
            is_near = routing.is_exit(address, site)
        else:
            is_near = any(routing.site_of[far] == site for far in wiring.neighbours[address])
        if is_near:
            return _BY_ADDRESS
        ports = routing.ports_to_site(address, site)
        return self._number(address, ports, routing.weights_to_site(address, site))

    def _work_out_to_address(self, address: int, target: int) -> int:
        ports = self.routing.ports_towards(address, target)
        return self._number(address, ports, self.routing.weights_towards(address, target))

    def _number(self, address: int, ports: tuple[int, ...], weights: tuple[int, ...]) -> int:
        key = (address, ports, weights)
        if key not in self._numbers:
            group = self._group(address, ports, weights)
            self._numbers[key] = len(self.groups)
            self.groups.append(group)
            self._channels.extend(group.channels)
            self._shares.extend(group.shares)
            self._starts.append(len(self._channels))
        return self._numbers[key]

    def _group(self, address: int, ports: tuple[int, ...], weights: tuple[int, ...]) -> Group:
        network = self._network
        from_here = network.channels_from(address)
        channels = [from_here[port] for port in ports]
        is_nic = self._wiring.is_nic(address)
        parts: dict[int, float]
        if weights and (self._nics_weigh or not is_nic):
            parts = dict(zip(channels, weights, strict=True))
        elif len(channels) > 1 and (is_nic or network.transport_at(address).paths is PathChoice.ADAPTIVE):
            # A port takes a frame when it is free, so one that is slow or short of credits takes fewer.
            parts = {channel: float(network.rates[channel]) for channel in channels}
        else:
            parts = dict.fromkeys(channels, 1)
        if is_nic and network.dark:
            # A NIC leaves a port as soon as its link is down. A switch waits for the manager.
            parts = {
                each: part for each, part in parts.items() if reverse_of(each) not in network.dark
            } or parts
        total = sum(parts.values())
        return Group(tuple(parts), shares=tuple(part / total for part in parts.values()), weights=weights)
