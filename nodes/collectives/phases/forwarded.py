"""The phases of `hierarchical` across the domains of two networks, for alltoall, dispatch and combine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.forwarded import PIECE_BYTES
from fabriclab.nodes.collectives.phases.call import Call, FabricCall
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, between, joined
from fabriclab.nodes.collectives.phases.relayed import NO_RELAY, hops_by_relays, in_pieces, summed
from fabriclab.nodes.collectives.rails import Rails, rails_for
from fabriclab.numerics.dtypes import Array

# A combine tells each domain the rank and the weight of every choice of the tokens that went there.
_BYTES_PER_CHOICE = np.dtype(np.int32).itemsize + np.dtype(np.float64).itemsize


def alltoall(call: FabricCall) -> Iterator[Phase]:
    yield in_pieces(*alltoall_hops(call, rails_for(call.fabric, call.members)))


def alltoall_hops(call: Call, rails: Rails) -> tuple[list[list[Exchange]], int]:
    def exits_from(domain: int) -> Array:
        exits = (rails.on_rail_of(target, domain) for target in range(call.ranks))
        return np.array([NO_RELAY if rank is None else rank for rank in exits])

    return hops_by_relays(call, call.chunk, rails.domains, exits_from, are_neighbours_last=True)


class _Entries:
    """The flows from each source to its entry to every other domain, and on from there."""

    def __init__(self, call: FabricCall) -> None:
        rails = rails_for(call.fabric, call.members)
        domains = range(len(rails.domains))
        self._xpus = call.xpus[0]
        self._domains = rails.domains
        self._domain_of = np.array(rails.domain_of)
        # By source and domain. A source is its own entry to its own domain.
        self._entries = np.array(
            [[rails.entry_to(each, rank) for each in domains] for rank in range(call.ranks)]
        )
        self._tokens_across = call.tokens.wanted(self._domain_of)

    def across(self, row_bytes: int) -> Flows:
        """A row for each token and each domain that it goes to."""
        rows = self._tokens_across
        return summed(
            self._xpus[:, None], self._xpus[self._entries], rows * row_bytes, _pieces(rows, row_bytes)
        )

    def inside(self, rows: Array, row_bytes: int, *, of_strangers: bool) -> Flows:
        """`rows` are by source and target. The sources are those of other domains, or of the target's own."""
        parts = []
        for domain, ranks in enumerate(self._domains):
            is_stranger = self._domain_of != domain
            sources = np.flatnonzero(is_stranger == of_strangers)
            # By entry and source.
            enters = (np.array(ranks)[:, None] == self._entries[sources, domain]).astype(float)
            own_rows = rows[sources[:, None], ranks]
            totals = enters @ own_rows * row_bytes
            own = self._xpus[ranks]
            parts.append(summed(own[:, None], own, totals, enters @ _pieces(own_rows, row_bytes)))
        return joined(parts)


def _pieces(rows: Array, row_bytes: int) -> Array:
    """The last piece is never full, and so may be empty."""
    pieces: Array = rows // max(1, PIECE_BYTES // max(1, row_bytes)) + 1
    return pieces


def _most_pieces(flows: Flows) -> int:
    """Those of the busiest sender, whose host link takes them one at a time."""
    return int(np.bincount(flows.senders, flows.counts).max())


def dispatch(call: FabricCall) -> Iterator[Phase]:
    entries = _Entries(call)
    record_bytes = call.tokens.record_bytes
    records = call.tokens.wanted(np.arange(call.ranks))
    across = entries.across(record_bytes)
    at_home = entries.inside(records, record_bytes, of_strangers=False)
    spread = entries.inside(records, record_bytes, of_strangers=True)
    yield in_pieces([[Exchange(at_home)], [Exchange(across), Exchange(spread)]], pieces=_most_pieces(across))


def combine(call: FabricCall) -> Iterator[Phase]:
    entries = _Entries(call)
    row_bytes = call.tokens.row_bytes
    outputs = call.tokens.choices(np.arange(call.ranks))
    top_k = call.tokens.expert_ranks.shape[2]
    told = entries.across(top_k * _BYTES_PER_CHOICE)
    # The ranks and the weights are a message each.
    questions = between(told.senders, told.receivers, told.totals / 2, counts=2)
    to_entries = entries.inside(outputs, row_bytes, of_strangers=True).backwards()
    at_home = entries.inside(outputs, row_bytes, of_strangers=False).backwards()
    answers = entries.across(row_bytes).backwards()
    to_strangers = [Exchange(joined([questions, to_entries])), Exchange(answers)]
    yield in_pieces([to_strangers, [Exchange(at_home)]], pieces=_most_pieces(answers))
