"""The phases of `hierarchical` on one network."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.phases import direct, halving_doubling, tree
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, between
from fabriclab.nodes.collectives.phases.relayed import hops_by_relays, in_pieces
from fabriclab.numerics.dtypes import Array


class _Rails:
    """In a domain with fewer ranks than rails, a rank serves several."""

    def __init__(self, call: Call) -> None:
        by_number: dict[int, list[int]] = {}
        for rank, number in enumerate(call.domains.tolist()):
            by_number.setdefault(number, []).append(rank)
        self.domains = list(by_number.values())
        self.count = max(map(len, self.domains))
        # These two are by rank.
        self.domain_of = np.empty(call.ranks, int)
        self.rail_of = np.empty(call.ranks, int)
        for domain, ranks in enumerate(self.domains):
            self.domain_of[ranks] = domain
            self.rail_of[ranks] = range(len(ranks))
        # The rank that serves each rail, by domain and rail.
        self.owners = np.array([(ranks * self.count)[: self.count] for ranks in self.domains])
        self._call = call
        self._share = call.size / self.count

    def along_each(self) -> Call:
        """The call on every rail, each with its share of the bytes."""
        xpus = self._call.xpus[:, self.owners.T].reshape(-1, len(self.domains))
        return Call(xpus=xpus, size=self._share, root=self.domain_of[self._call.root])

    def from_owners(self, sizes: float | Array | None = None, *, loops_back: bool = False) -> Flows:
        """Every rank gets each rail's share from that rail's owner in its own domain."""
        xpus = self._call.xpus
        sizes = self._share if sizes is None else sizes
        return between(xpus[:, self.owners[self.domain_of]], xpus[:, :, None], sizes, loops_back=loops_back)

    def from_root(self) -> Flows:
        call = self._call
        owners = call.xpus[:, self.owners[self.domain_of[call.root]]]
        return between(call.root_xpus, owners, self._share, loops_back=True)

    def to_every_domain(self) -> Flows:
        """A rank's chunk goes to the owner of its rail in each."""
        call = self._call
        owners = call.xpus[:, self.owners[:, self.rail_of]]
        return between(call.xpus[:, None, :], owners, call.chunk, loops_back=True)

    def chunks_by_rail(self) -> Array:
        """The bytes of the chunks of all ranks that are on each rail."""
        return self._call.chunk * np.bincount(self.rail_of)


def allreduce(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    yield Exchange(rails.from_owners().backwards())
    yield from halving_doubling.allreduce(rails.along_each())
    yield Exchange(rails.from_owners())


def reduce(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    yield Exchange(rails.from_owners().backwards())
    yield from tree.reduce(rails.along_each())
    yield Exchange(rails.from_root().backwards())


def broadcast(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    yield Exchange(rails.from_root())
    yield from tree.broadcast(rails.along_each())
    yield Exchange(rails.from_owners())


def allgather(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    yield Exchange(rails.to_every_domain())
    yield Exchange(rails.from_owners(rails.chunks_by_rail()))


def reduce_scatter(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    yield Exchange(rails.from_owners(rails.chunks_by_rail(), loops_back=True).backwards())
    yield Exchange(rails.to_every_domain().backwards())


def barrier(call: Call) -> Iterator[Phase]:
    rails = _Rails(call)
    leaders = call.xpus[:, rails.owners[:, 0]]
    from_leaders = between(leaders[:, rails.domain_of], call.xpus, 0)
    yield Exchange(from_leaders.backwards())
    yield from halving_doubling.barrier(Call(xpus=leaders, size=0))
    yield Exchange(from_leaders)


def _alltoall(call: Call, sizes: float | Array) -> Phase:
    rails = _Rails(call)

    def relays_in(domain: int) -> Array:
        relays: Array = rails.owners[domain, rails.rail_of]
        return relays

    return in_pieces(*hops_by_relays(call, sizes, rails.domains, relays_in, are_neighbours_last=False))


def alltoall(call: Call) -> Iterator[Phase]:
    yield _alltoall(call, call.chunk)


def dispatch(call: Call) -> Iterator[Phase]:
    yield _alltoall(call, direct.dispatched_bytes(call))


def combine(call: Call) -> Iterator[Phase]:
    yield _alltoall(call, direct.combined_bytes(call))
