"""The phases of `tree`. Ranks are counted from the root, as places in the tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, between
from fabriclab.nodes.collectives.tree import WORTH_WAITING_BYTES
from fabriclab.numerics.dtypes import Array


def _by_distance(ranks: int) -> list[Array]:
    """The children at each distance from their parents, nearest first."""
    distances = [2**bit for bit in range((ranks - 1).bit_length())]
    return [np.arange(distance, ranks, 2 * distance) for distance in distances]


def _by_depth(ranks: int) -> list[Array]:
    """The root's children, then theirs, and so on. A place's depth is the number of its bits that are set."""
    places = np.arange(1, ranks)
    depths = np.array([place.bit_count() for place in range(1, ranks)])
    return [places[depths == depth] for depth in np.unique(depths)]


def _to_children(call: Call, children: Array, *, is_chunked: bool) -> Flows:
    """Each child gets the whole tensor, or a chunk for each place that it heads."""
    xpus = call.ahead(call.root)
    distances = children & -children
    places_headed = np.minimum(distances, call.ranks - children)
    sizes = call.chunk * places_headed if is_chunked else call.size
    return between(xpus[:, children - distances], xpus[:, children], sizes)


def broadcast(call: Call) -> Iterator[Phase]:
    if call.size > WORTH_WAITING_BYTES:
        for children in reversed(_by_distance(call.ranks)):
            yield Exchange(_to_children(call, children, is_chunked=False), is_awaited=True)
    else:
        for children in _by_depth(call.ranks):
            yield Exchange(_to_children(call, children, is_chunked=False))


def scatter(call: Call) -> Iterator[Phase]:
    for children in _by_depth(call.ranks):
        yield Exchange(_to_children(call, children, is_chunked=True))


def reduce(call: Call) -> Iterator[Phase]:
    for children in _by_distance(call.ranks):
        yield Exchange(_to_children(call, children, is_chunked=False).backwards())


def gather(call: Call) -> Iterator[Phase]:
    for children in _by_distance(call.ranks):
        yield Exchange(_to_children(call, children, is_chunked=True).backwards())


def allreduce(call: Call) -> Iterator[Phase]:
    call = replace(call, root=0)
    yield from reduce(call)
    yield from broadcast(call)


def allgather(call: Call) -> Iterator[Phase]:
    call = replace(call, root=0)
    yield from gather(call)
    yield from broadcast(call)


def reduce_scatter(call: Call) -> Iterator[Phase]:
    call = replace(call, root=0)
    yield from reduce(call)
    yield from scatter(call)


def barrier(call: Call) -> Iterator[Phase]:
    return allreduce(call.with_size(0))
