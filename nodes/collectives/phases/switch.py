"""The phases of `switch`. A group that has no tree left takes those of `fallback.py` instead."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabriclab.nodes.collectives.moe import NO_EXPERT
from fabriclab.nodes.collectives.phases import direct, fallback
from fabriclab.nodes.collectives.phases.call import FabricCall
from fabriclab.nodes.collectives.phases.phase import EngineUse, Phase, PullHop, Together, TreeHop, between
from fabriclab.nodes.collectives.phases.tokens import without_repeats
from fabriclab.nodes.collectives.phases.trees import Trees, usable_trees
from fabriclab.nodes.hostlink import frames_per_burst
from fabriclab.numerics.dtypes import Array

# A dispatch first adds up how many tokens each rank will get, in this many bytes for each.
_COUNT_BYTES = 4


def _by_engines(call: FabricCall) -> tuple[FabricCall | None, FabricCall | None]:
    """The call of the groups that have a tree, and that of the others, if there are any."""
    has_tree = np.array([bool(trees) for trees in usable_trees(call)])
    served = replace(call, xpus=call.xpus[has_tree]) if has_tree.any() else None
    unserved = None if has_tree.all() else replace(call, xpus=call.xpus[~has_tree])
    return served, unserved


def reduce_parts(call: FabricCall, starts: Array, ends: Array) -> Iterator[Phase]:
    """Each rank gets the result's bytes from its start to its end."""
    served, unserved = _by_engines(call)
    if served:
        yield _reduction(served, starts, ends)
    if unserved:
        yield from fallback.reduction(unserved, starts, ends)


def _reduction(call: FabricCall, starts: Array, ends: Array) -> Phase:
    """Each tree takes a stripe of whole frames. A member that wants none of it still gets its credit."""
    trees = Trees(call)
    branches = trees.branches
    frames = math.ceil(call.size / trees.mtu)
    used = np.minimum(trees.counts, max(1, frames))
    is_used = trees.turns < used
    stripe_starts = np.minimum(frames * trees.turns // used * trees.mtu, call.size)
    stripe_ends = np.minimum(frames * (trees.turns + 1) // used * trees.mtu, call.size)
    stripes = stripe_ends - stripe_starts
    stripe_frames = np.ceil(stripes / trees.mtu)
    wanted_from = np.clip(starts, stripe_starts, stripe_ends)
    wanted_to = np.clip(ends, stripe_starts, stripe_ends)
    trees.add(
        TreeHop.TO_LEAF,
        trees=trees.numbers,
        senders=trees.xpus,
        receivers=trees.leaves,
        totals=stripes,
        counts=is_used,
        slots_taken=stripe_frames / branches.sums(np.ones(1))[branches.of_member],
    )
    own = branches.trees
    trees.add(
        TreeHop.TO_ROOT,
        trees=own,
        senders=branches.leaves,
        receivers=trees.roots[own, 0],
        totals=stripes[own, 0] * call.widening,
        counts=is_used[own, 0],
        slots_taken=stripe_frames[own, 0] / np.bincount(own)[own],
    )
    # A leaf asks for one span, which covers all that its members want.
    wants_any = wanted_from < wanted_to
    span_starts = np.full(len(own), float(call.size))
    span_ends = np.zeros(len(own))
    np.minimum.at(span_starts, branches.of_member[wants_any], wanted_from[wants_any])
    np.maximum.at(span_ends, branches.of_member[wants_any], wanted_to[wants_any])
    _add_ways_down(
        trees,
        to_leaves=(np.maximum(0, span_ends - span_starts), is_used[own, 0]),
        to_members=(wanted_to - wanted_from, is_used),
    )
    return trees.phase(EngineUse.REDUCTION)


def _add_ways_down(trees: Trees, to_leaves: tuple[Array, Array], to_members: tuple[Array, Array]) -> None:
    """Each pair has the bytes and the messages: by branch, and by tree and rank."""
    branches = trees.branches
    totals, counts = to_leaves
    roots = trees.roots[branches.trees, 0]
    trees.add(
        TreeHop.FROM_ROOT,
        trees=branches.trees,
        senders=roots,
        receivers=branches.leaves,
        totals=totals,
        counts=counts,
    )
    totals, counts = to_members
    trees.add(
        TreeHop.FROM_LEAF,
        trees=trees.numbers,
        senders=trees.leaves,
        receivers=trees.xpus,
        totals=totals,
        counts=counts,
    )


def allreduce(call: FabricCall) -> Iterator[Phase]:
    return reduce_parts(call, np.zeros(call.ranks), np.full(call.ranks, call.size))


def reduce(call: FabricCall) -> Iterator[Phase]:
    is_root = np.arange(call.ranks) == call.root
    return reduce_parts(call, np.zeros(call.ranks), np.where(is_root, call.size, 0))


def reduce_scatter(call: FabricCall) -> Iterator[Phase]:
    edges = np.linspace(0, call.size, call.ranks + 1)
    return reduce_parts(call, edges[:-1], edges[1:])


def barrier(call: FabricCall) -> Iterator[Phase]:
    return allreduce(call.with_size(0))


def _multicasts(call: FabricCall, sizes: Array, is_origin: Array, first_trees: Array) -> Phase:
    """The arrays are by rank. An origin's bursts go up to the trees' roots in turn, and down to the rest."""
    trees = Trees(call)
    branches = trees.branches
    burst_bytes = frames_per_burst(trees.mtu) * trees.mtu
    bursts = np.maximum(1, np.ceil(sizes / burst_bytes))
    turns = (trees.turns - first_trees) % trees.counts
    # These two are by tree and origin.
    counts = np.where(is_origin, np.ceil((bursts - turns) / trees.counts), 0)
    has_last_burst = is_origin & (turns == (bursts - 1) % trees.counts)
    totals = counts * burst_bytes - np.where(has_last_burst, bursts * burst_bytes - sizes, 0)
    trees.add(
        TreeHop.TO_ROOT,
        trees=trees.numbers,
        senders=trees.xpus,
        receivers=trees.roots,
        totals=totals,
        counts=counts,
    )
    is_alone = branches.sums(np.ones(1)) == 1

    def to_leaves(sent: Array) -> Array:
        """Nothing comes back to the leaf of an origin that is alone under it."""
        arriving: Array = sent.sum(axis=1)[branches.trees] - np.where(is_alone, branches.sums(sent), 0)
        return arriving

    def to_members(sent: Array) -> Array:
        arriving: Array = sent.sum(axis=1, keepdims=True) - sent
        return arriving

    _add_ways_down(trees, (to_leaves(totals), to_leaves(counts)), (to_members(totals), to_members(counts)))
    return trees.phase(EngineUse.MULTICAST)


def broadcast(call: FabricCall) -> Iterator[Phase]:
    served, unserved = _by_engines(call)
    data: list[Phase] = []
    if served and call.ranks > 1:
        is_root = np.arange(call.ranks) == call.root
        data.append(_multicasts(served, np.full(call.ranks, call.size), is_root, np.zeros(call.ranks, int)))
    if unserved:
        data += fallback.fetch(between(unserved.root_xpus, unserved.xpus, call.size, loops_back=True))
    yield Together([data, list(barrier(call))])


def parts_of_all(call: FabricCall, sizes: Array, first_trees: Array) -> Iterator[Phase]:
    """Every rank gets the part of every other. Both arrays are by rank."""
    served, unserved = _by_engines(call)
    if served and call.ranks > 1:
        yield _multicasts(served, sizes, np.ones(call.ranks, bool), first_trees)
    if unserved:
        yield from fallback.from_all(unserved, sizes[:, None])


def allgather(call: FabricCall) -> Iterator[Phase]:
    return parts_of_all(call, np.full(call.ranks, call.chunk), first_trees=np.zeros(call.ranks, int))


def dispatch(call: FabricCall) -> Iterator[Phase]:
    served, _ = _by_engines(call)
    if not served:
        yield from fallback.from_all(call, direct.dispatched_bytes(call))
        return
    yield from reduce_scatter(replace(call, size=_COUNT_BYTES * call.ranks, widening=1))
    trees = Trees(call)
    tokens = call.tokens
    branches = trees.branches
    is_own = tokens.expert_ranks == np.arange(call.ranks)[:, None, None]
    receivers = without_repeats(np.where(is_own, NO_EXPERT, tokens.expert_ranks))
    sent = np.zeros(trees.xpus.shape)
    arriving = np.zeros(trees.xpus.shape)
    at_leaves = np.zeros(len(branches.leaves))
    # A rank's tokens take the trees in turn.
    for tree, branch_of in enumerate(branches.of_member):
        own = receivers[:, tree :: len(trees.roots)]
        is_sent = own != NO_EXPERT
        reached = without_repeats(np.where(is_sent, branch_of[own], NO_EXPERT))
        sent[tree] = tokens.weight * is_sent.any(axis=2).sum(axis=1)
        arriving[tree] = tokens.weight * np.bincount(own[is_sent], minlength=call.ranks)
        at_leaves += tokens.weight * np.bincount(reached[reached != NO_EXPERT], minlength=len(at_leaves))
    size = tokens.record_bytes
    trees.add(
        TreeHop.TO_ROOT,
        trees=trees.numbers,
        senders=trees.xpus,
        receivers=trees.roots,
        totals=sent * size,
        counts=sent,
    )
    _add_ways_down(trees, to_leaves=(at_leaves * size, at_leaves), to_members=(arriving * size, arriving))
    yield trees.phase(EngineUse.MULTICAST)


def combine(call: FabricCall) -> Iterator[Phase]:
    served, _ = _by_engines(call)
    if not served:
        yield from fallback.from_all(call, direct.combined_bytes(call))
        return
    yield from barrier(call)
    yield _pulls(call)
    yield from barrier(call)


def _pulls(call: FabricCall) -> Phase:
    """A rank asks its nearest engine in each tree in turn, for one frame of one token's sum at a time."""
    trees = Trees(call)
    tokens = call.tokens
    branches = trees.branches
    frames_per_row = math.ceil(tokens.row_bytes / trees.mtu)
    frame_bytes = tokens.row_bytes / frames_per_row
    asked = np.zeros(trees.xpus.shape)
    # By branch and rank: the frames that the branch's engine fetches from that rank.
    fetched = np.zeros((len(branches.leaves), call.ranks))
    for tree, branch_of in enumerate(branches.of_member):
        own = tokens.expert_ranks[:, tree :: len(trees.roots)]
        asked[tree] = tokens.weight * frames_per_row * own.shape[1]
        np.add.at(fetched, (branch_of[:, None, None], own), tokens.weight * frames_per_row)
    numbers = trees.numbers
    trees.add(
        PullHop.QUESTION, trees=numbers, senders=trees.xpus, receivers=trees.leaves, totals=0, counts=asked
    )
    own_trees = branches.trees[:, None]
    engines = branches.leaves[:, None]
    trees.add(PullHop.FETCH, trees=own_trees, senders=engines, receivers=call.xpus, totals=0, counts=fetched)
    trees.add(
        PullHop.OPERAND,
        trees=own_trees,
        senders=call.xpus,
        receivers=engines,
        totals=fetched * frame_bytes,
        counts=fetched,
        slots_taken=fetched / tokens.expert_ranks.shape[2],
    )
    trees.add(
        PullHop.ANSWER,
        trees=numbers,
        senders=trees.leaves,
        receivers=trees.xpus,
        totals=asked * frame_bytes,
        counts=asked,
    )
    return trees.phase(EngineUse.PULL)
