"""The phases of `direct`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.direct import ONE_STEP_BYTES
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, between
from fabriclab.numerics.dtypes import Array


def _all_to_all(call: Call, sizes: float | Array) -> Flows:
    """An array of `sizes` is by sender and receiver."""
    return between(call.xpus[:, :, None], call.xpus[:, None, :], sizes)


def dispatched_bytes(call: Call) -> Array:
    """By sender and receiver."""
    return call.tokens.record_bytes * call.tokens.wanted(np.arange(call.ranks))


def combined_bytes(call: Call) -> Array:
    """By sender and receiver."""
    return call.tokens.row_bytes * call.tokens.choices(np.arange(call.ranks)).T


def alltoall(call: Call) -> Iterator[Phase]:
    yield Exchange(_all_to_all(call, call.chunk))


allgather = alltoall
reduce_scatter = alltoall


def allreduce(call: Call) -> Iterator[Phase]:
    if call.size * (call.ranks - 1) <= ONE_STEP_BYTES:
        yield Exchange(_all_to_all(call, call.size))
    else:
        yield from reduce_scatter(call)
        yield from allgather(call)


def barrier(call: Call) -> Iterator[Phase]:
    yield Exchange(_all_to_all(call, 0))


def gather(call: Call) -> Iterator[Phase]:
    yield Exchange(between(call.xpus, call.root_xpus, call.chunk))


def scatter(call: Call) -> Iterator[Phase]:
    yield Exchange(between(call.root_xpus, call.xpus, call.chunk))


def reduce(call: Call) -> Iterator[Phase]:
    yield Exchange(between(call.xpus, call.root_xpus, call.size))


def broadcast(call: Call) -> Iterator[Phase]:
    yield Exchange(between(call.root_xpus, call.xpus, call.size))


def dispatch(call: Call) -> Iterator[Phase]:
    yield Exchange(_all_to_all(call, dispatched_bytes(call)))


def combine(call: Call) -> Iterator[Phase]:
    yield Exchange(_all_to_all(call, combined_bytes(call)))
