"""Finds the way of many flows at once: the network that each takes, and the xPUs that relay it."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from fabriclab.flow.memo import PairMemo
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.ways import Connectivity, Leg, Way
from fabriclab.numerics.dtypes import Array

_NEEDS_RELAYS = -1


class Stage(NamedTuple):
    """The first legs of some flows, or their second legs, and so on."""

    flows: Array
    # The addresses of NICs or engines.
    sources: Array
    targets: Array


class WayFinder:
    """For one state of what the managers have made known."""

    def __init__(self, network: FlowNetwork) -> None:
        self._network = network
        self._wiring = network.wiring
        # By network. xPUs that are alike in it are joined to the same others, so the first stands for all.
        self._first_alike = [_first_alike(each) for each in network.connectivity]
        self._joins = [PairMemo(partial(_joins, each)) for each in network.connectivity]

    def way_between(self, sender: int, receiver: int, barred: Collection[int] = ()) -> Way:
        """With no open way, it is the one in which the flow waits. It is empty if there is none at all."""
        wiring = self._wiring
        # Engines come after all NICs, so only the higher of the two can be one if the other is an xPU.
        higher = max(sender, receiver)
        if wiring.is_switch(higher) or not wiring.has_relays:
            return (Leg(wiring.network_of(higher), sender, receiver),)
        for ways in self._network.ways:
            if way := ways.find(sender, receiver, barred):
                return way
        return ()

    def stages(self, senders: Array, receivers: Array, barred: Collection[int]) -> list[Stage]:
        """A flow with no way is in none of them."""
        networks = self._networks(senders, receivers)
        direct = np.flatnonzero(networks != _NEEDS_RELAYS)
        # By stage, each leg as its flow, network, sender and receiver.
        relayed: list[list[tuple[int, ...]]] = [[]]
        rest = np.flatnonzero(networks == _NEEDS_RELAYS)
        for flow, sender, receiver in zip(
            rest.tolist(), senders[rest].tolist(), receivers[rest].tolist(), strict=True
        ):
            for place, leg in enumerate(self.way_between(sender, receiver, barred)):
                if place == len(relayed):
                    relayed.append([])
                relayed[place].append((flow, *leg))
        tables = [np.array(legs, np.int64).reshape(-1, 4).T for legs in relayed]
        tables[0] = np.hstack([[direct, networks[direct], senders[direct], receivers[direct]], tables[0]])
        return [self._stage(*table) for table in tables if table.size]

    def _stage(self, flows: Array, networks: Array, senders: Array, receivers: Array) -> Stage:
        def addresses(ends: Array) -> Array:
            return np.where(self._wiring.is_switch(ends), ends, self._wiring.nic_of(ends, networks))  # type: ignore[arg-type]

        return Stage(flows, sources=addresses(senders), targets=addresses(receivers))

    def _networks(self, senders: Array, receivers: Array) -> Array:
        """The network of each flow whose way has one leg. The scale-up one comes first."""
        higher = np.maximum(senders, receivers)
        networks: Array = self._network.network_of[higher]
        if self._wiring.has_relays:
            between_xpus = np.flatnonzero(higher < self._wiring.xpus)
            networks[between_xpus] = _NEEDS_RELAYS
            for number, (alike, joins) in enumerate(zip(self._first_alike, self._joins, strict=True)):
                are_joined = joins.many(alike[senders[between_xpus]], alike[receivers[between_xpus]])
                networks[between_xpus[are_joined.astype(bool)]] = number
        return networks


def _first_alike(network: Connectivity) -> Array:
    unlike_any = network.dead.union(*network.cabled, *network.given_up)
    firsts: dict[Hashable, int] = {}
    return np.array(
        [
            xpu if xpu in unlike_any or not islands else firsts.setdefault(islands, xpu)
            for xpu, islands in enumerate(network.islands)
        ]
    )


def _joins(network: Connectivity, one: int, other: int) -> int:
    return int(network.joins(one, other))
