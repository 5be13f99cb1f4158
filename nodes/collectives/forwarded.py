"""`hierarchical` across the domains of a fabric with two networks, for alltoall, dispatch and combine.

Data crosses between domains once, on a rail, and takes one hop inside a domain before or after that. A part
of an alltoall changes rails in its sender's domain, as with NCCL's PXN. A token crosses on its sender's rail
and is spread in the receivers' domain, as with DeepEP; its outputs are added up there before they come back.

Between domains the tags are those below. Inside one, a message's tag is the rank that it is forwarded for.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives.moe import NO_EXPERT, Dispatched, TokenRouting, terms_of
from fabriclab.nodes.collectives.rails import Rails, rails_for
from fabriclab.numerics.arithmetic import fold, weighted_sum
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# Rows travel in pieces of about this size, so that one is forwarded while the next still crosses.
PIECE_BYTES = 64 * 2**10

_ROWS = 0
_EXPERT_RANKS = 1
_WEIGHTS = 2


class _Stream:
    """Rows on their way to one peer. Every piece but the last is full, which is how the peer sees the end."""

    def __init__(self, group: Group, peer: int, tag: int, like: Array) -> None:
        self._group = group
        self._peer = peer
        self._tag = tag
        self._waiting = like[:0]

    def write(self, rows: Array) -> None:
        waiting = np.concatenate([self._waiting, rows])
        piece = _rows_in_a_piece(waiting)
        while len(waiting) >= piece:
            self._group.start_send(self._peer, waiting[:piece], self._tag)
            waiting = waiting[piece:]
        self._waiting = waiting

    def close(self) -> None:
        self._group.start_send(self._peer, self._waiting, self._tag)


def _rows_in_a_piece(rows: Array) -> int:
    row_bytes: int = rows.shape[1] * rows.itemsize
    return max(1, PIECE_BYTES // max(1, row_bytes))


def _send_rows(group: Group, peer: int, tag: int, rows: Array) -> None:
    stream = _Stream(group, peer, tag, like=rows)
    stream.write(rows)
    stream.close()


async def _pieces_from(group: Group, peer: int, tag: int) -> AsyncIterator[Array]:
    while True:
        piece = await group.recv(peer, tag)
        yield piece
        if len(piece) < _rows_in_a_piece(piece):
            return


async def _rows_from(group: Group, peer: int, tag: int) -> Array:
    return np.concatenate([piece async for piece in _pieces_from(group, peer, tag)])


def _rails_of(group: Group) -> Rails:
    return rails_for(group._services.context.fabric, group._members)


def _other_domains(group: Group, rails: Rails) -> list[int]:
    """Each domain starts with the next one. All starting with the first would make an incast there."""
    own = rails.domain_of[group.rank]
    count = len(rails.domains)
    return [(own + step) % count for step in range(1, count)]


def _strangers(group: Group, rails: Rails) -> Iterator[int]:
    """The ranks of the other domains."""
    for domain in _other_domains(group, rails):
        yield from rails.domains[domain]


def _other_neighbours(group: Group, rails: Rails) -> list[int]:
    neighbours = rails.neighbours(group.rank)
    own_place = neighbours.index(group.rank)
    return neighbours[own_place + 1 :] + neighbours[:own_place]


async def alltoall(group: Group, xs: list[Array], state: None) -> list[Array]:
    """On a rail, a part's tag is the rank that it comes from."""
    rails = _rails_of(group)
    neighbours = _other_neighbours(group, rails)
    strangers = list(_strangers(group, rails))
    ys = list(xs)
    # The rails are the slower network, so what is for them goes first.
    for target in strangers:
        leaves_by = rails.exit_for(group.rank, target)
        if leaves_by == group.rank:
            group.start_send(target, xs[target], tag=group.rank)
        else:
            group.start_send(leaves_by, xs[target], tag=target)
    for target in neighbours:
        group.start_send(target, xs[target], tag=target)

    async def forward(source: int, target: int) -> None:
        group.start_send(target, await group.recv(source, tag=target), tag=source)

    async def receive_all() -> None:
        for source in neighbours:
            ys[source] = await group.recv(source, tag=group.rank)
        for source in strangers:
            ys[source] = await group.recv(rails.exit_for(source, group.rank), tag=source)

    forwards = [
        forward(source, target)
        for target in strangers
        for source in neighbours
        if rails.exit_for(source, target) == group.rank
    ]
    await asyncio.gather(receive_all(), *forwards)
    return ys


async def dispatch(
    group: Group, tokens: Array, experts: Array, num_experts: int, state: None, compress: str | None = None
) -> Dispatched:
    rails = _rails_of(group)
    routing = TokenRouting(tokens, experts, num_experts, group.size, compress)
    own_domain = rails.domain_of[group.rank]
    neighbours = _other_neighbours(group, rails)
    for domain in _other_domains(group, rails):
        records = routing.wanted_by(rails.domains[domain], routing.records)
        _send_rows(group, rails.entry_to(domain, group.rank), _ROWS, records)
    for peer in neighbours:
        _send_rows(group, peer, group.rank, routing.records_for(peer))

    async def spread(source: int) -> Array:
        """Passes the source's records on to the neighbours, and gives those that are for this rank."""
        streams = {peer: _Stream(group, peer, source, like=routing.records) for peer in neighbours}
        kept = []
        async for piece in _pieces_from(group, source, _ROWS):
            kept.append(routing.wanted_by([group.rank], piece))
            for peer, stream in streams.items():
                stream.write(routing.wanted_by([peer], piece))
        for stream in streams.values():
            stream.close()
        return np.concatenate(kept)

    async def records_from(source: int) -> Array:
        if source == group.rank:
            return routing.records_for(source)
        entry = rails.entry_to(own_domain, source)
        return await (spread(source) if entry == group.rank else _rows_from(group, entry, source))

    return routing.unpack(group.rank, await asyncio.gather(*map(records_from, range(group.size))))


async def combine(group: Group, outputs: Array, got: Dispatched, weights: Array, state: None) -> Array:
    """A rank tells its entry to each domain the experts and weights there, and gets a sum for each token."""
    rails = _rails_of(group)
    own_domain = rails.domain_of[group.rank]
    by_source = [outputs[rows] for rows in got._rows_by_source()]
    routes = [_routes_into(ranks, got._expert_ranks) for ranks in rails.domains]
    for domain in _other_domains(group, rails):
        tokens, expert_ranks = routes[domain]
        entry = rails.entry_to(domain, group.rank)
        group.start_send(entry, expert_ranks, _EXPERT_RANKS)
        group.start_send(entry, weights[tokens], _WEIGHTS)
    served = []
    for source in (*_strangers(group, rails), *_other_neighbours(group, rails)):
        entry = rails.entry_to(own_domain, source)
        if entry == group.rank:
            served.append(source)
        else:
            _send_rows(group, entry, source, by_source[source])

    async def answer(source: int) -> None:
        expert_ranks = await group.recv(source, _EXPERT_RANKS)
        its_weights = await group.recv(source, _WEIGHTS)
        stream = _Stream(group, source, _ROWS, like=outputs)
        async for row in _sums_in_domain(group, source, by_source[source], expert_ranks, its_weights):
            stream.write(row[None])
        stream.close()

    async def sums_from(domain: int) -> list[Array]:
        if domain != own_domain:
            return list(await _rows_from(group, rails.entry_to(domain, group.rank), _ROWS))
        tokens, expert_ranks = routes[domain]
        sums = _sums_in_domain(group, group.rank, by_source[group.rank], expert_ranks, weights[tokens])
        return [row async for row in sums]

    by_domain, _ = await asyncio.gather(
        asyncio.gather(*map(sums_from, range(len(rails.domains)))), asyncio.gather(*map(answer, served))
    )
    addends: dict[int, list[Array]] = {}
    for (tokens, _), sums in zip(routes, by_domain, strict=True):
        for token, row in zip(tokens.tolist(), sums, strict=True):
            addends.setdefault(token, []).append(row)
    result = np.zeros_like(outputs, shape=(len(weights), outputs.shape[1]))
    for token, rows in addends.items():
        result[token] = fold("sum", rows)
    return result


def _routes_into(ranks: list[int], expert_ranks: Array) -> tuple[Array, Array]:
    """The tokens that chose an expert on these ranks, and their rows of `expert_ranks` with no others."""
    is_there = np.isin(expert_ranks, ranks)
    tokens = np.flatnonzero(is_there.any(axis=1))
    return tokens, np.where(is_there, expert_ranks, NO_EXPERT)[tokens].astype(np.int32)


async def _sums_in_domain(
    group: Group, source: int, own_rows: Array, expert_ranks: Array, weights: Array
) -> AsyncIterator[Array]:
    """The weighted sum of this domain's outputs for each of the source's tokens, as soon as they are here."""
    neighbours = _other_neighbours(group, _rails_of(group))
    pieces = {peer: _pieces_from(group, peer, source) for peer in neighbours}
    arrived: dict[int, list[Array]] = {peer: [] for peer in neighbours}
    arrived[group.rank] = list(own_rows)
    for _, terms in terms_of(expert_ranks, weights):
        for term in terms:
            while term.row >= len(arrived[term.rank]):
                arrived[term.rank].extend(await anext(pieces[term.rank]))
        rows = [arrived[term.rank][term.row] for term in terms]
        yield weighted_sum(rows, [term.weight for term in terms])
    # A neighbour's last piece may be empty. It still shows that the neighbour has made the same call.
    for rest in pieces.values():
        async for _piece in rest:
            pass
