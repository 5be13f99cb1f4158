"""Tells which degraded states are equal by symmetry, by colour refinement.

A state is a graph. Its nodes are the devices, the servers, the job's ranks and their groups. Its edges are
the cables and host links with their settings, and the ties of each rank to its xPU, to the one it started on
and to its groups. Failed parts are marked. Each node starts with a colour for what it is, and is recoloured
from the colours of its edges and neighbours until no class of nodes splits any further. States that end with
the same colours, each as often, count as equal.

So two dead NICs under one ToR differ from two under different ToRs, and a slow cable anywhere sets apart all
that is near it. The names of devices play no part, and so nor does the luck of a hash.

Colours are 64-bit hashes, and a node adds up those around it, which needs no sorting.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping

import numpy as np

from fabriclab.model.channels import channels_of, reverse_of
from fabriclab.numerics.dtypes import Array
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, devices_lost_with
from fabriclab.orchestrator.experiments.availability.roles import Roles
from fabriclab.orchestrator.topology.loading.load import Topology


def _mixed(values: Array) -> Array:
    """SplitMix64's finaliser. Sums of its results are as good as never equal by chance."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ (values >> 31)
    return mixed


class Symmetry:
    def __init__(self, topology: Topology, roles: Roles, home: Array) -> None:
        """`home` has each rank's own xPU."""
        wiring = topology.wiring
        self._wiring = wiring
        self._home = home
        self._domain_of = np.array(wiring.domain_of)
        self._numbers: dict[Hashable, int] = {}
        # The nodes' first colours, and the edges as senders, receivers and colours, each in batches.
        self._nodes: list[Array] = []
        self._edges: list[tuple[Array, Array, Array]] = []
        self._add_devices(topology)
        self._add_cables(topology)
        self._ranks = self._add_nodes(("rank", role) for role in roles.of_rank.tolist())
        self._tie(self._ranks, home, "home")
        for kind, groups in enumerate(roles.groups):
            nodes = self._add_nodes([("group", kind)] * len(groups))
            self._tie(nodes.repeat(groups.shape[1]), self._ranks[groups.ravel()], "member")
        # These come last, so that `_refined` finds them.
        self._tie(self._ranks, home, "placed")
        self._first_colours = np.concatenate(self._nodes)
        self._senders, self._receivers, self._edge_colours = map(
            np.concatenate, zip(*self._edges, strict=True)
        )
        self._healthy = self._refined((), {})

    # The graph.

    def _colours(self, labels: Iterable[Hashable]) -> Array:
        numbers = self._numbers
        return _mixed(np.array([numbers.setdefault(label, len(numbers) + 1) for label in labels], np.uint64))

    def _add_nodes(self, labels: Iterable[Hashable]) -> Array:
        first = sum(map(len, self._nodes))
        self._nodes.append(self._colours(labels))
        return first + np.arange(len(self._nodes[-1]))

    def _tie(self, ones: Array, others: Array, label: str) -> None:
        there, back = self._colours([(label, "there"), (label, "back")])
        self._edges += [(ones, others, np.full(len(ones), there)), (others, ones, np.full(len(ones), back))]

    def _add_devices(self, topology: Topology) -> None:
        """Their nodes have their device numbers."""
        wiring = self._wiring
        xpus = self._add_nodes(("xpu", topology.class_of.get(xpu)) for xpu in range(wiring.xpus))

        def label_of(address: int) -> Hashable:
            channels = wiring.host_channels(address) if wiring.is_nic(address) else ()
            host_links = tuple(frozenset(topology.host_overrides.get(each, {}).items()) for each in channels)
            abilities = topology.survey.abilities.get(address)
            return wiring.network_of(address), topology.switches.get(address), abilities, host_links

        others = self._add_nodes(map(label_of, range(len(wiring.names))))
        self._tie(
            np.array([wiring.xpu_of(nic) for nic in wiring.nics]), others[: wiring.nic_count], "host link"
        )
        self._servers = self._add_nodes(["server"] * len(wiring.servers))
        if wiring.server_of:
            self._tie(self._servers[wiring.server_of], xpus, "server")
        rails = {xpu: rail for members in wiring.xpus_by_server for rail, xpu in enumerate(members)}
        self._rail_colours = self._colours(("rail", rails.get(xpu)) for xpu in range(wiring.xpus))

    def _add_cables(self, topology: Topology) -> None:
        """Parallel channels make one edge, whose colour is the sum of theirs. These edges come first."""
        wiring = self._wiring
        channels = np.arange(wiring.channels)
        links = self._colours(topology.links)
        # A channel's colour also has the settings of the other direction, which carries its acknowledgements.
        self._channel_colours = _mixed(_mixed(links) + links[reverse_of(channels)])
        self._channel_colours[[each for cable in topology.survey.shut for each in channels_of(cable)]] = 0
        senders = wiring.xpus + np.fromiter(map(wiring.sender, range(wiring.channels)), np.int64)
        pairs = senders * wiring.devices + senders[reverse_of(channels)]
        edges, self._edge_of_channel = np.unique(pairs, return_inverse=True)
        colours = np.zeros(len(edges), np.uint64)
        np.add.at(colours, self._edge_of_channel, self._channel_colours)
        self._edges.insert(0, (*np.divmod(edges, wiring.devices), colours))

    # States.

    def key_of(self, failed: Collection[Part], moves: Mapping[int, int]) -> Hashable:
        """It is the same for equal states. `moves` has the xPU of each rank that is not on its own."""
        if len(failed) <= 1 and not moves:
            return tuple(map(self.class_of, failed))
        return int(_mixed(self._refined(failed, moves)).sum())

    def class_of(self, part: Part) -> Hashable:
        """It is the same for the parts that the healthy state does not tell apart."""
        if part.kind is PartKind.CABLE:
            channels = channels_of(part.number)
            ends = [self._healthy[self._wiring.device_number(self._wiring.sender(each))] for each in channels]
            edges = self._edge_colours[self._edge_of_channel[list(channels)]]
            return frozenset(zip(ends, edges, self._channel_colours[list(channels)], strict=True))
        return self.classes_of(devices_lost_with(self._wiring, part))

    def classes_of(self, devices: list[int]) -> Hashable:
        return tuple(sorted(self._healthy[devices].tolist()))

    def _refined(self, failed: Collection[Part], moves: Mapping[int, int]) -> Array:
        """By node, its colour once no class splits any further."""
        wiring = self._wiring
        placement = self._home.copy()
        placement[list(moves)] = list(moves.values())
        count = len(placement)
        senders = np.concatenate([self._senders[:-count], placement])
        receivers = np.concatenate([self._receivers[: -2 * count], placement, self._ranks])
        cut = [each for part in failed if part.kind is PartKind.CABLE for each in channels_of(part.number)]
        edge_colours = self._edge_colours.copy()
        np.subtract.at(edge_colours, self._edge_of_channel[cut], self._channel_colours[cut])

        colours = self._first_colours.copy()
        dead = {device for part in failed for device in devices_lost_with(wiring, part)}
        colours[list(dead)] += self._colours(["dead"])
        if len(np.unique(np.unique(self._domain_of[placement], return_counts=True)[1])) > 1:
            # A collective uses only as many rails as its smallest domain has ranks, and prefers the lowest.
            colours[: wiring.xpus] += self._rail_colours
        classes = 0
        while classes < (classes := _count_classes(colours)):
            around = _mixed(colours)
            np.add.at(around, receivers, _mixed(colours[senders] + edge_colours))
            colours = _mixed(around)
        return colours


def _count_classes(colours: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(colours))))
