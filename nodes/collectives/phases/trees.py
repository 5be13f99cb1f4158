"""The aggregation trees of a call's groups, as arrays, and the flows along them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fabriclab.model.trees import GroupTree, GroupTrees
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.phase import EngineUse, Flows, InEngines, joined
from fabriclab.numerics.dtypes import Array


def usable_trees(call: FabricCall) -> list[list[GroupTree]]:
    """By group."""
    network = call.network
    if network is call.abandoned:
        return [[] for _ in call.xpus]
    fabric = call.fabric
    nics = fabric.nics_in(network)
    by_group = []
    for members in call.xpus.tolist():
        key = (GroupTrees, *members)
        if key not in fabric.worked_out:
            fabric.worked_out[key] = GroupTrees(fabric.engines, [nics[member] for member in members])
        by_group.append(fabric.worked_out[key].usable(call.engines[network]))
    return by_group


class Branches(NamedTuple):
    """The engines that members are cabled to, once for each tree that they are in."""

    trees: Array
    leaves: Array
    # The branch of each member, by tree and rank.
    of_member: Array

    def sums(self, by_member: Array) -> Array:
        by_member = np.broadcast_to(by_member, self.of_member.shape)
        return np.bincount(self.of_member.ravel(), by_member.ravel(), len(self.leaves))


class Trees:
    """The trees of groups that all have some. Its arrays are by tree and rank.

    Flows are added hop by hop, and `phase` then has them all.
    """

    def __init__(self, call: FabricCall) -> None:
        by_group = usable_trees(call)
        nics = call.fabric.nics_in(call.network)
        per_group = [len(trees) for trees in by_group]
        self.network = call.network
        self.mtu = call.fabric.networks[self.network].transport.mtu
        self._groups = np.repeat(np.arange(len(by_group)), per_group)
        self.xpus = call.xpus[self._groups]
        # How many trees its group has, and its turn among them. Each group starts with another.
        self.counts = np.repeat(per_group, per_group)[:, None]
        places = np.concatenate([np.arange(count) for count in per_group])
        self.turns = (places + self._groups)[:, None] % self.counts
        self.roots = np.array([[tree.root] for trees in by_group for tree in trees])
        self.leaves = np.array(
            [
                [tree.nearest_engine(nics[xpu]) for xpu in members]
                for members, trees in zip(call.xpus.tolist(), by_group, strict=True)
                for tree in trees
            ]
        )
        self.numbers = np.arange(len(self.roots))[:, None]
        addresses = int(self.leaves.max()) + 1
        keys, of_member = np.unique(self.numbers * addresses + self.leaves, return_inverse=True)
        self.branches = Branches(keys // addresses, keys % addresses, of_member.reshape(self.leaves.shape))
        self._flows: list[Flows] = []
        self._labels: list[tuple[Array, Array, Array]] = []

    def add(
        self,
        hop: int,
        *,
        trees: Array,
        senders: Array,
        receivers: Array,
        totals: float | Array,
        counts: float | Array,
        slots_taken: float | Array = 0,
    ) -> None:
        """The arguments are broadcast. A tree of one tier has no hop between its leaf and its root."""
        columns = np.broadcast_arrays(trees, senders, receivers, totals, counts, slots_taken)
        exists = np.broadcast_to((senders != receivers) & (counts > 0), columns[0].shape)
        trees, senders, receivers, totals, counts, slots_taken = (column[exists] for column in columns)
        self._flows.append(Flows(senders, receivers, totals / counts, counts.astype(float)))
        self._labels.append((self._groups[trees], np.full(len(trees), hop), slots_taken.astype(float)))

    def phase(self, use: EngineUse) -> InEngines:
        groups, hops, slots_taken = map(np.concatenate, zip(*self._labels, strict=True))
        return InEngines(joined(self._flows), use, self.network, groups, hops, slots_taken)
