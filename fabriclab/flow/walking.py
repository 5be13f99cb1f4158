"""The paths of hashed and pinned flows.

All flows are followed together, a hop at a time, with the labels and hashes that frames have. So they collide
exactly where their frames would. A connection that uses several of its NIC's ports has a *branch* for each.
"""

from __future__ import annotations

import functools

import numpy as np

from fabriclab.flow.connections import Connections, Legs, Paths
from fabriclab.flow.network import NOTHING, FlowNetwork
from fabriclab.flow.port_groups import PortGroups
from fabriclab.flow.segments import Segments
from fabriclab.model.channels import reverse_of
from fabriclab.model.hashing import (
    hash_seed_of,
    hashed_label,
    hashed_place,
    label_offset,
    pinned_label,
    pinned_place,
    pinned_shift,
    place_at_nic,
)
from fabriclab.numerics.dtypes import Array


class Walker:
    """For one set of routes, in one state of the links."""

    def __init__(
        self, network: FlowNetwork, segments: Segments, groups: PortGroups, connections: Connections
    ) -> None:
        self._network = network
        self._segments = segments
        self._groups = groups
        self._connections = connections
        self._loses_acknowledgements = bool((network.longest_payloads == NOTHING).any())

    def paths(self, legs: Legs, first_groups: Array) -> Paths:
        network = self._network
        ports = self._groups.sizes(first_groups)
        keeps_to_one_port = self._connections.terms["keeps_to_one_port"][legs.kinds]
        first_labels, labels = self._labels(legs, np.where(keeps_to_one_port, ports, 1))
        own_ports = place_at_nic(legs.sources, first_labels, legs.queue_pairs, ports)

        # From here on the arrays are by branch. Those of a leg lie together, from its entry in `firsts` on.
        counts = np.where(keeps_to_one_port, 1, ports)
        firsts = np.cumsum(counts) - counts
        leg_of = np.repeat(np.arange(len(counts)), counts)
        turns = np.arange(len(leg_of)) - firsts[leg_of]
        places = np.where(keeps_to_one_port[leg_of], own_ports[leg_of], turns)
        channels = self._groups.channels(first_groups[leg_of], places)
        sources = legs.sources[leg_of]
        targets = legs.targets[leg_of]
        hops, last_channels = self._follow(channels, sources, targets, labels[leg_of])
        is_broken = network.longest_payloads[hops].min(axis=0) < legs.payloads[leg_of]
        is_paused = np.asarray(network.is_paused[hops].any(axis=0))
        if self._loses_acknowledgements:
            # They leave by the port at which the data came, and take a path of their own.
            back, _ = self._follow(reverse_of(last_channels), targets, sources, labels[leg_of])
            is_broken |= network.longest_payloads[back].min(axis=0) == NOTHING

        # A connection that has found one of its ports silent keeps to the others, if any of them works.
        works = ~(is_broken | is_paused)
        may_avoid = self._connections.are_steered(legs) & np.logical_or.reduceat(works, firsts)
        is_used = works | ~may_avoid[leg_of]
        parts = np.where(is_used, self._groups.shares(first_groups[leg_of], places), 0)
        shares = parts / np.add.reduceat(parts, firsts)[leg_of]

        rows = np.full((len(counts), 2 + counts.max() * len(hops)), self._segments.padding, order="F")
        rows[:, 0] = self._segments.of_channels(network.from_host[legs.sources], 1)
        rows[:, 1] = self._segments.of_channels(network.to_host[legs.targets], 1)
        for share in np.unique(shares[is_used]).tolist():
            alike = np.flatnonzero(shares == share)
            for hop, crossed in enumerate(hops):
                columns = 2 + turns[alike] * len(hops) + hop
                rows[leg_of[alike], columns] = self._segments.of_channels(crossed[alike], share)

        def worst(by_branch: Array) -> Array:
            return np.maximum.reduceat(np.where(is_used, by_branch, 0), firsts)

        return Paths(
            rows=rows,
            latencies=worst(network.latencies[hops].sum(axis=0)),
            byte_times=worst(network.byte_times[hops].sum(axis=0)),
            is_broken=worst(is_broken).astype(bool),
            is_paused=worst(is_paused).astype(bool),
            first_channels=np.where(keeps_to_one_port, channels[firsts], 0),
        )

    def _labels(self, legs: Legs, ports: Array) -> tuple[Array, Array]:
        """The label of the first queue pair between the two ends of each leg, and that of the leg's own."""
        connections = self._connections
        moves = connections.moves(legs)
        shifts = pinned_shift(legs.queue_pairs, connections.terms["queue_pairs"][legs.kinds], ports)
        first_labels = pinned_label(moves)
        labels = pinned_label(moves + shifts)
        hashed = np.flatnonzero(~connections.terms["is_pinned"][legs.kinds] | connections.are_unpinned(legs))
        if len(hashed):
            offset_of = functools.partial(label_offset, self._network.fabric.seed)
            each_offset = map(offset_of, legs.sources[hashed].tolist(), legs.targets[hashed].tolist())
            offsets = np.fromiter(each_offset, np.int64)
            first_labels[hashed] = hashed_label(offsets, moves[hashed], np.zeros_like(offsets))
            labels[hashed] = hashed_label(offsets, moves[hashed], legs.queue_pairs[hashed])
        return first_labels, labels

    def _follow(self, channels: Array, sources: Array, targets: Array, labels: Array) -> tuple[Array, Array]:
        """The channels that each branch crosses, by hop, and the last of them."""
        network = self._network
        hops = [channels]
        last_channels = channels.copy()
        going = np.flatnonzero(network.receivers[channels] != targets)
        while len(going):
            came_by = last_channels[going]
            switches = network.receivers[came_by]
            groups = self._groups.towards(switches, targets[going])
            ports = self._groups.sizes(groups)
            places = pinned_place(labels[going], network.in_ports[came_by], ports)
            hashed = np.flatnonzero((labels[going] > 0) & (ports > 1))
            chosen = going[hashed]
            places[hashed] = self._hashed_places(
                switches[hashed], groups[hashed], sources[chosen], targets[chosen], labels[chosen]
            )
            last_channels[going] = self._groups.channels(groups, places)
            hops.append(np.full(len(channels), network.unlimited_channel))
            hops[-1][going] = last_channels[going]
            going = going[network.receivers[last_channels[going]] != targets[going]]
        return np.array(hops), last_channels

    def _hashed_places(
        self, switches: Array, groups: Array, sources: Array, targets: Array, labels: Array
    ) -> list[int]:
        seeds = self._hash_seeds
        known = self._groups.groups
        columns = (switches.tolist(), groups.tolist(), sources.tolist(), targets.tolist(), labels.tolist())
        return [
            hashed_place(
                seeds[switch], source, target, label, len(known[group].channels), known[group].weights
            )
            for switch, group, source, target, label in zip(*columns, strict=True)
        ]

    @functools.cached_property
    def _hash_seeds(self) -> dict[int, int]:
        network = self._network
        return {
            switch: hash_seed_of(network.fabric.seed, network.wiring.names[switch], settings.hash_seed)
            for switch, settings in network.switches.items()
        }
