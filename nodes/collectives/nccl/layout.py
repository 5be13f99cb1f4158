"""The nodes of a group, and the rings and trees that the library lays through them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.model.nccl import Nodes
from fabriclab.model.settings import FabricPlan
from fabriclab.nodes.collectives.rails import Rails, Seat, rails_for
from fabriclab.numerics.dtypes import Array

NO_PARENT = -1


class Spread(NamedTuple):
    """How a group lies over its nodes. It is all that the choice of an algorithm knows of the group."""

    ranks: int
    nodes: int
    # The ranks of the smallest node, each of which has a NIC.
    rails: int

    @property
    def per_node(self) -> float:
        return self.ranks / self.nodes

    @property
    def tree_height(self) -> int:
        return self.nodes.bit_length() - 1


def spread_of(nodes: Nodes, domains: Sequence[int]) -> Spread:
    """`domains` has each rank's."""
    sizes = Counter(_node_numbers(nodes, domains))
    return Spread(ranks=len(domains), nodes=len(sizes), rails=min(sizes.values()))


def _node_numbers(nodes: Nodes, domains: Sequence[int]) -> Sequence[int]:
    if nodes is Nodes.OF_A_DOMAIN:
        return domains
    return [0] * len(domains) if nodes is Nodes.ALL else range(len(domains))


class Layout:
    """All its numbers are ranks, and a path has the number of the rail on which it enters the first node."""

    def __init__(self, rails: Rails) -> None:
        self.rails = rails
        self.spread = Spread(ranks=len(rails.domain_of), nodes=len(rails.domains), rails=rails.count)
        # By rank.
        self.node_of = np.array(rails.domain_of)
        self.ring = functools.cache(self._ring)
        self.tree = functools.cache(self._tree)
        self.tree_of_heads = functools.cache(self._tree_of_heads)

    def _ring(self, path: int) -> Array:
        """The ranks in their order. A ring leaves a node on the rail on which it enters the next.

        So it enters and leaves by different GPUs, and every NIC carries one path each way, to one peer.
        """
        rails = self.rails
        if self.spread.nodes == 1:
            return np.arange(self.spread.ranks)
        entry_rails = (path + _rail_shifts(self.spread)) % rails.count
        order = []
        for node, (ranks, heads) in enumerate(zip(rails.domains, rails.heads, strict=True)):
            first = heads[entry_rails[node]]
            last = heads[entry_rails[(node + 1) % len(entry_rails)]]
            order += [first, *(rank for rank in _from_on(ranks, first) if rank not in (first, last))]
            if last != first:
                order.append(last)
        return np.array(order)

    def _tree(self, path: int, is_second: bool) -> Array:
        """By rank, its parent. A node's ranks hang from its head in a chain."""
        parents = self.tree_of_heads(path, is_second).copy()
        for ranks, heads in zip(self.rails.domains, self.rails.heads, strict=True):
            chain = _from_on(ranks, heads[path])
            parents[chain[1:]] = chain[:-1]
        return parents

    def _tree_of_heads(self, path: int, is_second: bool) -> Array:
        """By rank, its parent among the heads of this rail. The other ranks have none."""
        heads = np.array(self.rails.on_rail(path))
        parent_nodes = double_binary_tree(len(heads), is_second=is_second)
        parents = np.full(self.spread.ranks, NO_PARENT)
        parents[heads] = np.where(parent_nodes == NO_PARENT, NO_PARENT, heads[parent_nodes])
        return parents


def _from_on(ranks: list[int], first: int) -> list[int]:
    place = ranks.index(first)
    return ranks[place:] + ranks[:place]


def _rail_shifts(spread: Spread) -> Array:
    """By node, how many rails on from its own a path enters. Neighbours differ, the last and first too."""
    shifts = np.arange(spread.nodes) % 2
    if spread.nodes % 2:
        shifts[-1] = 2
    return shifts


def double_binary_tree(nodes: int, *, is_second: bool) -> Array:
    """By node, its parent. A node that has children in one of the two trees is a leaf of the other."""
    numbers = np.arange(nodes)
    # The first tree has the odd nodes as its leaves, and a node's height is that of its lowest set bit.
    lowest_bits = numbers & -numbers
    above = (numbers ^ lowest_bits) | (lowest_bits << 1)
    parents = np.where(above < nodes, above, numbers ^ lowest_bits)
    # By its place in the tree, the node that takes it.
    node_at = numbers
    if is_second:
        node_at = np.roll(numbers, -1) if nodes % 2 else numbers[::-1]
    by_node = np.empty(nodes, int)
    by_node[node_at] = node_at[parents]
    by_node[node_at[0]] = NO_PARENT
    return by_node


def depths_in(parents: Array) -> Array:
    """By rank, its hops from the root."""
    depths = np.zeros(len(parents), int)
    ancestors = parents
    while (has_more := ancestors != NO_PARENT).any():
        depths += has_more
        ancestors = np.where(has_more, parents[ancestors], NO_PARENT)
    return depths


def layout_for(fabric: FabricPlan, members: Sequence[int]) -> Layout:
    """The ranks of a group that are in one process share the answer."""
    key = (Layout, tuple(members))
    if key not in fabric.worked_out:
        assert fabric.nccl
        if fabric.nccl.nodes is Nodes.OF_A_DOMAIN:
            rails = rails_for(fabric, members)
        else:
            places = range(len(members)) if fabric.nccl.nodes is Nodes.ALL else [0] * len(members)
            seats = [Seat(turn=0, place_in_server=place) for place in places]
            rails = Rails(_node_numbers(fabric.nccl.nodes, members), seats)
        fabric.worked_out[key] = Layout(rails)
    layout: Layout = fabric.worked_out[key]
    return layout
