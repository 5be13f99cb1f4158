"""The phases of `ring`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Chain, Exchange, Phase, Ring, between
from fabriclab.nodes.collectives.ring import SEGMENT_BYTES
from fabriclab.numerics.dtypes import Array


def allreduce(call: Call) -> Iterator[Phase]:
    yield Ring(between(call.xpus, call.ahead(1), call.chunk, counts=2 * (call.ranks - 1)))


def allgather(call: Call) -> Iterator[Phase]:
    yield Ring(between(call.xpus, call.ahead(1), call.chunk, counts=call.ranks - 1))


reduce_scatter = allgather


def barrier(call: Call) -> Iterator[Phase]:
    return allgather(call.with_size(0))


def _chain(call: Call, head: int, size: float, counts: int | Array) -> Chain:
    xpus = call.ahead(head)
    return Chain(between(xpus[:, :-1], xpus[:, 1:], size, counts), hops=call.ranks - 1)


def _in_segments(call: Call, head: int) -> Chain:
    segments = max(1, int(call.size // SEGMENT_BYTES))
    return _chain(call, head, call.size / segments, segments)


def broadcast(call: Call) -> Iterator[Phase]:
    yield _in_segments(call, head=call.root)


def reduce(call: Call) -> Iterator[Phase]:
    yield _in_segments(call, head=call.root + 1)


def gather(call: Call) -> Iterator[Phase]:
    chain = _chain(call, call.root + 1, call.chunk, counts=np.arange(1, call.ranks))
    yield chain._replace(starts_everywhere=True)


def scatter(call: Call) -> Iterator[Phase]:
    yield _chain(call, call.root, call.chunk, counts=np.arange(call.ranks - 1, 0, -1))


def alltoall(call: Call) -> Iterator[Phase]:
    for step in range(1, call.ranks):
        yield Exchange(between(call.xpus, call.ahead(step), call.chunk))
