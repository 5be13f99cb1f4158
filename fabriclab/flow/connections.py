"""What each connection has agreed on, and what it has done by itself about a silent path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fabriclab.flow.memo import PairMemo
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.settings import PathChoice, TransportSettings
from fabriclab.numerics.dtypes import Array
from fabriclab.transport.negotiation import settings_between
from fabriclab.transport.paths import TIMEOUTS_TO_UNPIN, is_time_to_move
from fabriclab.transport.receiver import frames_per_ack

# A connection's name has room for this many queue pairs between two addresses.
_QUEUE_PAIRS = 2**24
NO_CONNECTION = -1

# The fields of `Connections.terms`, which is what the router needs of a connection's settings.
_TERMS = np.dtype(
    [
        ("mtu", np.float64),
        ("header", np.float64),
        # In bytes of payload.
        ("window", np.float64),
        ("queue_pairs", np.int64),
        ("is_sprayed", bool),
        ("is_pinned", bool),
        ("keeps_to_one_port", bool),
        ("go_back_n", bool),
        ("halves_on_loss", bool),
        ("rtt", np.float64),
        ("reorder_allowance", np.float64),
        ("frames_per_ack", np.float64),
    ]
)


class Legs(NamedTuple):
    """Some connections, each from one NIC or engine to another. Each array has an entry for each."""

    sources: Array
    targets: Array
    # The number of the queue pair among all between the two.
    queue_pairs: Array
    # The place of its settings in `Connections.terms`.
    kinds: Array
    # The payload of its longest frame.
    payloads: Array

    def only(self, chosen: Array) -> Legs:
        return Legs(*(column[chosen] for column in self))


class Paths(NamedTuple):
    """The paths of some legs. Where one forks, the times are those of the slowest branch."""

    rows: Array
    # These two are from NIC to NIC, without the host links.
    latencies: Array
    byte_times: Array
    # Whether frames are lost on it for good, and whether they wait in a paused device.
    is_broken: Array
    is_paused: Array
    # The channel by which it leaves, if it keeps to one port, and otherwise 0.
    first_channels: Array


class Connections:
    def __init__(self, network: FlowNetwork) -> None:
        self._network = network
        self._addresses = len(network.wiring.names)
        # By kind of connection.
        self.settings: list[TransportSettings] = []
        self.terms: Array = np.empty(0, _TERMS)
        self._kinds: dict[tuple[TransportSettings, int, bool], int] = {}
        # Addresses are alike if they have equal cables to the same neighbours, and the same abilities.
        fabric = network.fabric
        first_alike: dict[Hashable, int] = {}
        for_nics = [
            first_alike.setdefault((place, fabric.abilities.get(nic)), nic)
            for nic, place in enumerate(fabric.path_map.place_of)
        ]
        self._first_alike = np.array([*for_nics, *network.wiring.switches])
        self._kind_between = PairMemo(self._work_out_kind)
        # The rest are by a connection's name: how often it has moved to another path, whether it has given
        # up pinned paths, and whether it keeps to those of its paths that work.
        self._moves: Counter[int] = Counter()
        self._unpinned: dict[int, bool] = {}
        self._steered: dict[int, bool] = {}

    def kinds(self, sources: Array, targets: Array) -> Array:
        return self._kind_between.many(self._first_alike[sources], self._first_alike[targets])

    def _work_out_kind(self, source: int, target: int) -> int:
        network = self._network
        fabric = network.fabric
        settings = settings_between(fabric, network.transport_at(source), source, target)
        with_engine = fabric.is_switch(source) or fabric.is_switch(target)
        rate = 0 if with_engine else self._planned_rate(source, target, settings)
        key = (settings, settings.window_at(rate), with_engine)
        if key not in self._kinds:
            self._kinds[key] = len(self.settings)
            self.settings.append(settings)
            terms = (
                settings.mtu,
                settings.header,
                settings.window_at(rate) * settings.mtu,
                1 if with_engine else settings.connections,
                settings.paths.is_by_frame,
                settings.paths is PathChoice.PINNED,
                settings.keeps_to_one_port,
                settings.go_back_n,
                settings.congestion == "tcp" and not with_engine,
                settings.rtt_ps,
                settings.reorder_allowance,
                frames_per_ack(settings),
            )
            self.terms = np.append(self.terms, np.array([terms], _TERMS))
        return self._kinds[key]

    def _planned_rate(self, source: int, target: int, settings: TransportSettings) -> int:
        """That of the ports which the connection may use in the healthy fabric."""
        network = self._network
        channels = network.wiring.channels_from(source)
        ports = network.planned_routing.ports_towards(source, target) or range(len(channels))
        rates = [network.planned_links[channels[port]].usable_rate for port in ports]
        return max(rates, default=0) if settings.keeps_to_one_port else sum(rates)

    # Names.

    def names(self, legs: Legs) -> Array:
        names: Array = (legs.sources * self._addresses + legs.targets) * _QUEUE_PAIRS + legs.queue_pairs
        return names

    def ends_of(self, names: Array) -> tuple[Array, Array]:
        """The source and the target of each."""
        return np.divmod(names // _QUEUE_PAIRS, self._addresses)

    def legs_of(self, names: Array) -> Legs:
        """With full frames."""
        sources, targets = self.ends_of(names)
        kinds = self.kinds(sources, targets)
        return Legs(sources, targets, names % _QUEUE_PAIRS, kinds, payloads=self.terms["mtu"][kinds])

    # Silent paths.

    @contextmanager
    def as_if_steered(self, names: Array) -> Iterator[Legs]:
        """For a while, these connections keep to those of their paths that work, if they have several."""
        legs = self.legs_of(names)
        steered = self._steered
        self._steered = dict.fromkeys(names[~self.terms["keeps_to_one_port"][legs.kinds]].tolist(), True)
        try:
            yield legs
        finally:
            self._steered = steered

    def on_timeouts(self, names: Array, timeouts: Array) -> None:
        """Each of these connections has had no answer this many times in a row."""
        kinds = self.kinds(*self.ends_of(names)).tolist()
        by_name = dict(zip(names.tolist(), zip(kinds, timeouts.tolist(), strict=True), strict=True))
        for name, (kind, count) in by_name.items():
            settings = self.settings[kind]
            if not settings.keeps_to_one_port:
                self._steered[name] = True
            if not settings.paths.is_by_frame and is_time_to_move(count, ports=1):
                self._moves[name] += 1
                self._unpinned[name] = count >= TIMEOUTS_TO_UNPIN
        self._network.version += 1

    def moves(self, legs: Legs) -> Array:
        return self._look_up(self._moves, legs, np.int64)

    def are_unpinned(self, legs: Legs) -> Array:
        return self._look_up(self._unpinned, legs, bool)

    def are_steered(self, legs: Legs) -> Array:
        return self._look_up(self._steered, legs, bool)

    def _look_up(self, by_name: Mapping[int, int], legs: Legs, dtype: type) -> Array:
        if not by_name:
            return np.zeros(len(legs.sources), dtype)
        return np.array([by_name.get(name, 0) for name in self.names(legs).tolist()], dtype)
