"""Finds what each flow crosses, by the choices that xPUs, NICs and switches would make for its frames.

An end of a flow is an xPU's index or an engine's address. A hashed or pinned flow is followed port by port,
with the hashes that the switches use, so it collides where its frames would. A sprayed one is split evenly at
each switch, and that is worked out once for all flows that enter the switches alike and go to one site.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fabriclab.flow.network import FlowNetwork, bytes_per_ps, wire_rate
from fabriclab.flow.segments import Segments
from fabriclab.model.channels import reverse_of
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.hashing import flow_label, hash_seed_of, hashed_place, pinned_label, pinned_place
from fabriclab.model.routes import Routing
from fabriclab.model.settings import PathChoice, TransportSettings
from fabriclab.model.ways import Leg, Way
from fabriclab.numerics.dtypes import Array

# The sizes with which a message crosses a host link. They are those of `nodes.hostlink`.
_DESCRIPTOR_BYTES = 32
_BURST_BYTES = 64 * 2**10
# Sets of flows are remembered with their paths until they have this many flows in all.
_FLOWS_REMEMBERED = 2**21


class _Stretch(NamedTuple):
    """A part of a flow's path, or all of it. Where it forks, the times are those of the slowest branch."""

    segments: tuple[int, ...]
    # The time that an empty frame takes, and what each byte of its payload adds at all the hops together.
    latency: float
    byte_time: float


# Where flows are after a stretch: each address, with the share of the bytes that is there.
_Front = tuple[tuple[int, float], ...]


class Routed(NamedTuple):
    """Some flows as they are routed at present. Each array has an entry for each."""

    rows: Array
    latencies: Array
    byte_times: Array
    # The payload of a frame, and the header that each costs.
    mtus: Array
    headers: Array
    # What the transport's window and the slowest channel let each reach on an idle fabric.
    window_rates: Array
    rates_alone: Array
    relays: Array
    # The index of its class among the fabric's.
    classes: Array

    def delays(self, sizes: Array) -> Array:
        """How much longer a message takes than its bytes do at its rate. Each hop stores a frame."""
        is_moving = self.rates_alone > 0
        rates = np.where(is_moving, self.rates_alone, np.inf)
        frames = np.minimum(sizes, self.mtus)
        in_relays = self.relays * np.minimum(sizes - frames, _BURST_BYTES) / rates
        delays: Array = self.latencies + frames * np.maximum(0, self.byte_times - 1 / rates) + in_relays
        return delays

    def with_headers(self, sizes: Array) -> Array:
        """Capacities allow for the headers of full frames, so a short last frame counts as a little more."""
        frames = np.maximum(1, np.ceil(sizes / self.mtus))
        amounts: Array = (sizes + frames * self.headers) * self.mtus / (self.mtus + self.headers)
        return amounts


class Router:
    def __init__(self, network: FlowNetwork, segments: Segments) -> None:
        self._network = network
        self._wiring = network.wiring
        self._fabric = network.fabric
        self._segments = segments
        self._no_way = _Stretch((segments.number({network.dead_channel: 1}),), 0, 0)
        # These three are by address, and never change.
        self._channels: dict[int, list[int]] = {}
        self._ports: dict[int, dict[int, int]] = {}
        self._hash_seeds: dict[int, int] = {}
        self._forget()

    def _forget(self) -> None:
        self._version = self._network.version
        self._routed: dict[tuple[bytes, bytes, Collection[int]], Routed] = {}
        self._remembered_flows = 0
        self._hops: dict[tuple[int, float], _Stretch] = {}
        self._heads: dict[tuple[int, tuple[int, ...]], tuple[_Stretch, _Front]] = {}
        self._trunks: dict[tuple[_Front, int], tuple[_Stretch, _Front]] = {}
        self._tails: dict[tuple[_Front, int], _Stretch] = {}

    def route(self, senders: Array, receivers: Array, barred: Collection[int] = ()) -> Routed:
        """`barred` are the xPUs that may not relay."""
        if self._version != self._network.version:
            self._forget()
        key = (senders.tobytes(), receivers.tobytes(), barred)
        if key not in self._routed:
            if self._remembered_flows > _FLOWS_REMEMBERED:
                self._routed.clear()
                self._remembered_flows = 0
            self._remembered_flows += len(senders)
            self._routed[key] = self._route(senders.tolist(), receivers.tolist(), barred)
        return self._routed[key]

    def _route(self, senders: list[int], receivers: list[int], barred: Collection[int]) -> Routed:
        rows = []
        figures = []
        for sender, receiver in zip(senders, receivers, strict=True):
            way = self.way_between(sender, receiver, barred)
            path = _in_series([self._leg(leg) for leg in way]) if way else self._no_way
            rows.append(path.segments)
            figures.append((path.latency, path.byte_time, way[0].network if way else 0, max(1, len(way)) - 1))
        columns = list(itertools.zip_longest(*rows, fillvalue=self._segments.padding))
        segment_rows = np.array(columns, np.int64).T
        latencies, byte_times, networks, relays = np.array(figures).T
        transports = [network.transport for network in self._fabric.networks]
        by_network = np.array([(each.mtu, each.header, each.window) for each in transports])
        mtus, headers, windows = by_network[networks.astype(int)].T
        round_trips = (2 * latencies + mtus * byte_times) / (1 + relays)
        window_rates = np.divide(windows * mtus, round_trips, out=np.zeros(len(mtus)), where=round_trips > 0)
        crossings = self._segments.crossings(segment_rows)
        on_links = crossings.rates_alone(self._network.capacities[crossings.channels])
        return Routed(
            rows=segment_rows,
            latencies=latencies,
            byte_times=byte_times,
            mtus=mtus,
            headers=headers,
            window_rates=window_rates,
            rates_alone=np.minimum(on_links, window_rates),
            relays=relays,
            classes=self._classes(senders, receivers),
        )

    def _classes(self, senders: list[int], receivers: list[int]) -> Array:
        class_of = self._fabric.class_of
        if not class_of:
            return np.zeros(len(senders), np.int64)
        ends = [[class_of.get(end, DATA_CLASS) for end in side] for side in (senders, receivers)]
        classes: Array = np.max(ends, axis=0) - DATA_CLASS
        return classes

    def way_between(self, sender: int, receiver: int, barred: Collection[int] = ()) -> Way:
        """It is empty if there is none."""
        wiring = self._wiring
        # Engines come after all NICs, so only the higher of the two can be one if the other is an xPU.
        higher = max(sender, receiver)
        if wiring.is_switch(higher) or not wiring.has_relays:
            return (Leg(wiring.network_of(higher), sender, receiver),)
        for ways in self._network.ways:
            if way := ways.find(sender, receiver, barred):
                return way
        return ()

    # One leg.

    def _leg(self, leg: Leg) -> _Stretch:
        wiring = self._wiring
        source = leg.sender if wiring.is_switch(leg.sender) else wiring.nic_of(leg.sender, leg.network)
        target = leg.receiver if wiring.is_switch(leg.receiver) else wiring.nic_of(leg.receiver, leg.network)
        if source == target:
            return _in_series([self._hop(channel, 1) for channel in wiring.host_channels(source)])
        routing = self._network.routings[leg.network]
        transport = self._fabric.networks[leg.network].transport
        ports = self._ports_that_are_up(source, routing.ports_towards(source, target))
        if not ports:
            return self._no_way
        if transport.paths not in (PathChoice.ECMP, PathChoice.PINNED):
            return self._sprayed(source, target, ports, routing)
        return self._on_chosen_paths(source, target, ports, routing, transport)

    def _ports_that_are_up(self, address: int, ports: tuple[int, ...]) -> tuple[int, ...]:
        """A NIC leaves a port as soon as its link is down. A switch waits for the manager."""
        dark = self._network.dark
        if not dark:
            return ports
        channels = self._channels_from(address)
        return tuple(port for port in ports if reverse_of(channels[port]) not in dark) or ports

    def _on_chosen_paths(
        self, source: int, target: int, ports: tuple[int, ...], routing: Routing, transport: TransportSettings
    ) -> _Stretch:
        wiring = self._wiring
        is_pinned = transport.paths is PathChoice.PINNED
        label = pinned_label(moves=0) if is_pinned else flow_label(self._fabric.seed, source, target, moves=0)
        if transport.keeps_to_one_port:
            ports = (ports[(source + abs(label)) % len(ports)],)
        branches = []
        for channel, share in self._shares_of_ports(source, ports).items():
            hops = [self._hop(channel, share)]
            while (switch := wiring.receiver(channel)) != target:
                group = routing.ports_towards(switch, target)
                if len(group) == 1:
                    place = 0
                elif is_pinned:
                    place = pinned_place(label, self._port_of(switch, reverse_of(channel)), len(group))
                else:
                    place = hashed_place(self._hash_seed(switch), source, target, label, len(group))
                channel = self._channels_from(switch)[group[place]]
                hops.append(self._hop(channel, share))
            branches.append(_in_series(hops))
        host_links = [self._hop(channel, 1) for channel in self._from_host(source) + self._to_host(target)]
        return _in_series([_side_by_side(branches), *host_links])

    def _sprayed(self, source: int, target: int, ports: tuple[int, ...], routing: Routing) -> _Stretch:
        if (source, ports) not in self._heads:
            shares = self._shares_of_ports(source, ports)
            self._heads[source, ports] = (
                self._one_step(shares, self._from_host(source)),
                self._front(shares),
            )
        head, front = self._heads[source, ports]
        site = routing.site_of[target]
        if front == ((target, 1),):
            return _in_series([head, *(self._hop(channel, 1) for channel in self._to_host(target))])
        if (front, site) not in self._trunks:
            self._trunks[front, site] = self._spread(front, site, routing)
        trunk, exits = self._trunks[front, site]
        if (exits, target) not in self._tails:
            self._tails[exits, target] = self._last_step(exits, target, routing)
        return _in_series([head, trunk, self._tails[exits, target]])

    def _spread(self, front: _Front, site: int, routing: Routing) -> tuple[_Stretch, _Front]:
        """From these switches on, farthest first, as far as those that the site's addresses hang off."""
        distances = routing.distances_to(site)
        arriving = defaultdict(float, front)
        times = dict.fromkeys(arriving, (0.0, 0.0))
        waiting = sorted((-distances[switch], switch) for switch in arriving)
        shares: dict[int, float] = {}
        exits = []
        while waiting:
            _, switch = heapq.heappop(waiting)
            if routing.is_exit(switch, site):
                exits.append((switch, round(arriving[switch], 9)))
                continue
            group = routing.ports_to_site(switch, site)
            latency, byte_time = times[switch]
            for port in group:
                channel = self._channels_from(switch)[port]
                far = self._wiring.receiver(channel)
                if far not in arriving:
                    heapq.heappush(waiting, (-distances[far], far))
                shares[channel] = arriving[switch] / len(group)
                arriving[far] += shares[channel]
                hop = self._hop(channel, 1)
                times[far] = max(times.get(far, (0, 0)), (latency + hop.latency, byte_time + hop.byte_time))
        segments = (self._segments.number(shares),) if shares else ()
        return _Stretch(segments, *max(times[switch] for switch, _ in exits)), tuple(sorted(exits))

    def _last_step(self, exits: _Front, target: int, routing: Routing) -> _Stretch:
        shares: dict[int, float] = {}
        for switch, share in exits:
            group = routing.ports_towards(switch, target) if switch != target else ()
            shares |= {self._channels_from(switch)[port]: share / len(group) for port in group}
        return self._one_step(shares, self._to_host(target)) if shares else _Stretch((), 0, 0)

    def _one_step(self, shares: dict[int, float], host_channels: list[int]) -> _Stretch:
        """Cables side by side. With the host link before or after them they are one segment."""
        latency, byte_time = max(map(self._times_of, shares))
        for host_latency, host_byte_time in map(self._times_of, host_channels):
            latency += host_latency
            byte_time += host_byte_time
        segment = self._segments.number(shares | dict.fromkeys(host_channels, 1))
        return _Stretch((segment,), latency, byte_time)

    def _shares_of_ports(self, address: int, ports: tuple[int, ...]) -> dict[int, float]:
        """By channel. Each port takes a frame when it is free, so a faster one takes more."""
        channels = self._channels_from(address)
        if len(ports) == 1:
            return {channels[ports[0]]: 1}
        rates = {channels[port]: wire_rate(self._network.links[channels[port]]) for port in ports}
        total = sum(rates.values())
        return {channel: rate / total for channel, rate in rates.items()}

    def _front(self, shares: dict[int, float]) -> _Front:
        arriving: dict[int, float] = defaultdict(float)
        for channel, share in shares.items():
            arriving[self._wiring.receiver(channel)] += share
        return tuple(sorted((address, round(share, 9)) for address, share in arriving.items()))

    # One hop.

    def _from_host(self, address: int) -> list[int]:
        """The channel from this NIC's xPU. An engine has none."""
        return [self._wiring.host_channels(address)[0]] if self._wiring.is_nic(address) else []

    def _to_host(self, address: int) -> list[int]:
        return [self._wiring.host_channels(address)[1]] if self._wiring.is_nic(address) else []

    def _hop(self, channel: int, share: float) -> _Stretch:
        if (channel, share) not in self._hops:
            segments = (self._segments.number({channel: share}),)
            self._hops[channel, share] = _Stretch(segments, *self._times_of(channel))
        return self._hops[channel, share]

    def _times_of(self, channel: int) -> tuple[float, float]:
        network = self._network
        if host_link := network.host_links.get(channel):
            byte_time = 1 / bytes_per_ps(host_link.rate)
            return host_link.latency + _DESCRIPTOR_BYTES * byte_time, byte_time
        link = network.links[channel]
        far = self._wiring.receiver(channel)
        pipeline = network.switches[far].latency if self._wiring.is_switch(far) else 0
        byte_time = 1 / wire_rate(link)
        header_time = network.transport_at(far).header * byte_time
        return link.flight + link.jitter / 2 + pipeline + header_time, byte_time

    def _channels_from(self, address: int) -> list[int]:
        if address not in self._channels:
            self._channels[address] = self._wiring.channels_from(address)
        return self._channels[address]

    def _port_of(self, address: int, channel: int) -> int:
        if address not in self._ports:
            self._ports[address] = {each: port for port, each in enumerate(self._channels_from(address))}
        return self._ports[address][channel]

    def _hash_seed(self, switch: int) -> int:
        if switch not in self._hash_seeds:
            given = self._network.switches[switch].hash_seed
            self._hash_seeds[switch] = hash_seed_of(self._fabric.seed, self._wiring.names[switch], given)
        return self._hash_seeds[switch]


def _in_series(stretches: list[_Stretch]) -> _Stretch:
    if len(stretches) == 1:
        return stretches[0]
    segments, latencies, byte_times = zip(*stretches, strict=True)
    return _Stretch(sum(segments, ()), sum(latencies), sum(byte_times))


def _side_by_side(stretches: list[_Stretch]) -> _Stretch:
    if len(stretches) == 1:
        return stretches[0]
    segments, latencies, byte_times = zip(*stretches, strict=True)
    return _Stretch(sum(segments, ()), max(latencies), max(byte_times))
