"""The phases of `halving-doubling`."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.nodes.collectives.halving_doubling import distances
from fabriclab.nodes.collectives.phases import tree
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Exchange, Phase, between

gather = tree.gather
scatter = tree.scatter


def reduce_scatter(call: Call) -> Iterator[Phase]:
    for distance, held in distances(call.ranks):
        yield Exchange(between(call.xpus, call.ahead(distance), call.chunk * (held - distance)))


def allgather(call: Call) -> Iterator[Phase]:
    for distance, held in reversed(distances(call.ranks)):
        yield Exchange(between(call.xpus, call.ahead(-distance), call.chunk * (held - distance)))


def allreduce(call: Call) -> Iterator[Phase]:
    yield from reduce_scatter(call)
    yield from allgather(call)


def reduce(call: Call) -> Iterator[Phase]:
    yield from reduce_scatter(call)
    yield from gather(call)


def broadcast(call: Call) -> Iterator[Phase]:
    yield from scatter(call)
    yield from allgather(call)


def barrier(call: Call) -> Iterator[Phase]:
    return allgather(call.with_size(0))
