"""Who sends how much to whom in each algorithm of the xPUs, for estimating its time without running it.

A phase is a set of messages that are in flight together. A reduce has the messages of a broadcast, backwards,
and a reduce_scatter those of an allgather. A map of paths is the same both ways, so each pair is described
once. The root is taken to be rank 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fabriclab.nodes.collectives.direct import ONE_STEP_BYTES
from fabriclab.nodes.collectives.halving_doubling import distances
from fabriclab.nodes.collectives.ring import SEGMENT_BYTES
from fabriclab.numerics.dtypes import Array


class Phase(NamedTuple):
    """The three arrays have an entry for each message."""

    senders: Array
    receivers: Array
    sizes: Array
    # How often each message is sent, each time after one from the rank before.
    repeats: int = 1
    # Whether the first of each must wait for the first of all those before it.
    is_chain: bool = False


# Takes a group's xPUs in the order of their ranks, the domain of each, and the whole buffer's size.
Description = Callable[[Array, Array, float], Iterator[Phase]]


def _phase(senders: Array, receivers: Array, size: float | Array, repeats: int = 1) -> Phase:
    """The arrays are broadcast against each other. What a rank hands itself crosses no cable."""
    senders, receivers, sizes = np.broadcast_arrays(senders, receivers, size)
    crosses = senders != receivers
    return Phase(senders[crosses], receivers[crosses], sizes[crosses], repeats)


def _twice(one_way: Description) -> Description:
    """An allreduce as a reduce_scatter and an allgather, or as a reduce and a broadcast."""

    def both_ways(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
        for phase in one_way(xpus, domains, size):
            yield phase._replace(senders=phase.receivers, receivers=phase.senders)
            yield phase

    return both_ways


def _ring_allgather(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    yield _phase(xpus, np.roll(xpus, -1), size / len(xpus), repeats=len(xpus) - 1)


def _ring_allreduce(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    yield _phase(xpus, np.roll(xpus, -1), size / len(xpus), repeats=2 * (len(xpus) - 1))


def _ring_broadcast(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    segments = max(1, int(size // SEGMENT_BYTES))
    yield _phase(xpus[:-1], xpus[1:], size / segments, repeats=segments)._replace(is_chain=True)


def _ring_reduce(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    """Its chain runs the same way round as a broadcast's, and so starts after the root."""
    return _ring_broadcast(np.roll(xpus, -1), domains, size)


def _direct_allgather(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    yield _phase(xpus[:, None], xpus, size / len(xpus))


def _direct_allreduce(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    if size * (len(xpus) - 1) <= ONE_STEP_BYTES:
        yield _phase(xpus[:, None], xpus, size)
    else:
        yield from _twice(_direct_allgather)(xpus, domains, size)


def _direct_broadcast(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    yield _phase(xpus[:1], xpus, size)


def _doubling_allgather(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    for distance, held in distances(len(xpus)):
        yield _phase(xpus, np.roll(xpus, distance), size * (held - distance) / len(xpus))


def _doubling_broadcast(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    yield from _tree_scatter(xpus, size)
    yield from _doubling_allgather(xpus, domains, size)


def _tree_levels(ranks: int) -> Iterator[tuple[Array, Array]]:
    """The parents and the children at each distance in a binomial tree, by rank."""
    for bit in range((ranks - 1).bit_length()):
        distance = 2**bit
        children = np.arange(distance, ranks, 2 * distance)
        yield children - distance, children


def _tree_broadcast(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    for parents, children in _tree_levels(len(xpus)):
        yield _phase(xpus[parents], xpus[children], size)


def _tree_scatter(xpus: Array, size: float) -> Iterator[Phase]:
    for parents, children in _tree_levels(len(xpus)):
        ranks_below = np.minimum(children - parents, len(xpus) - children)
        yield _phase(xpus[parents], xpus[children], size * ranks_below / len(xpus))


class _Rails:
    """The rails of `hierarchical`, as arrays."""

    def __init__(self, xpus: Array, domains: Array) -> None:
        numbers = {domain: number for number, domain in enumerate(dict.fromkeys(domains.tolist()))}
        members = [xpus[domains == domain] for domain in numbers]
        self.count = max(map(len, members))
        # The xPU that serves each rail, by domain and rail.
        self.owners = np.array([np.resize(each, self.count) for each in members])
        # The xPU that serves each rail in a rank's own domain, by rank and rail.
        self.nearest = self.owners[[numbers[domain] for domain in domains.tolist()]]
        self.rail_of = np.argmax(self.nearest == xpus[:, None], axis=1)

    def along_each(self, describe: Description, size: float) -> Iterator[Phase]:
        """Runs an algorithm on every rail at once, each with its share of the bytes."""
        domains = np.arange(len(self.owners))
        for phase in describe(domains, domains, size / self.count):
            yield _phase(self.owners[phase.senders], self.owners[phase.receivers], phase.sizes[:, None])


def _hierarchical_allreduce(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    rails = _Rails(xpus, domains)
    yield _phase(xpus[:, None], rails.nearest, size / rails.count)
    yield from rails.along_each(_twice(_doubling_allgather), size)
    yield _phase(rails.nearest, xpus[:, None], size / rails.count)


def _hierarchical_broadcast(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    rails = _Rails(xpus, domains)
    yield _phase(xpus[:1], rails.owners[0], size / rails.count)
    yield from rails.along_each(_tree_broadcast, size)
    yield _phase(rails.nearest, xpus[:, None], size / rails.count)


def _hierarchical_allgather(xpus: Array, domains: Array, size: float) -> Iterator[Phase]:
    rails = _Rails(xpus, domains)
    chunk = size / len(xpus)
    yield _phase(xpus, rails.owners[:, rails.rail_of], chunk)
    yield _phase(rails.nearest, xpus[:, None], chunk * np.bincount(rails.rail_of))


_ALLGATHERS: dict[str, Description] = {
    "ring": _ring_allgather,
    "direct": _direct_allgather,
    "halving-doubling": _doubling_allgather,
    "hierarchical": _hierarchical_allgather,
}
_BROADCASTS: dict[str, Description] = {
    "ring": _ring_broadcast,
    "direct": _direct_broadcast,
    "tree": _tree_broadcast,
    "halving-doubling": _doubling_broadcast,
    "hierarchical": _hierarchical_broadcast,
}
# The descriptions by collective and algorithm. A collective that is not here is chosen for by rule alone,
# which suits those whose algorithms all send the same bytes across a thin link.
PHASES: dict[str, dict[str, Description]] = {
    "allreduce": {
        "ring": _ring_allreduce,
        "direct": _direct_allreduce,
        "tree": _twice(_tree_broadcast),
        "halving-doubling": _twice(_doubling_allgather),
        "hierarchical": _hierarchical_allreduce,
    },
    "allgather": _ALLGATHERS,
    "reduce_scatter": _ALLGATHERS,
    "broadcast": _BROADCASTS,
    "reduce": _BROADCASTS | {"ring": _ring_reduce},
}
