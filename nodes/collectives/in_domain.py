"""The moves inside one domain that `pipelined.py` is made of. Their `group` is the domain's ranks.

The engines and the xPUs both add by rank and round once, so the choice between them does not change the bits.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives import switch
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

NOTHING = range(0)
# The reductions in an engine share its rate. Given all segments in flight, it would end them all together,
# and the rails would idle until then.
SEGMENTS_IN_ENGINES = 3


class EngineTurns:
    """Lets a pipeline's segments into the engines, a few at a time and in their order.

    A semaphore could let different segments in on different ranks, which would never end.
    """

    def __init__(self) -> None:
        self._has_entered: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._has_left: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    @contextlib.asynccontextmanager
    async def of(self, segment: int) -> AsyncIterator[None]:
        try:
            if segment >= SEGMENTS_IN_ENGINES:
                await self._has_left[segment - SEGMENTS_IN_ENGINES].wait()
                del self._has_left[segment - SEGMENTS_IN_ENGINES]
                # An engine adds a chunk once all ranks have sent it, so all must send in one order.
                await self._has_entered[segment - 1].wait()
                del self._has_entered[segment - 1]
            self._has_entered[segment].set()
            yield
        finally:
            self._has_left[segment].set()


def part_of(x: Array, span: range) -> Array:
    return x[span.start : span.stop]


def _others_in_turn(group: Group) -> list[int]:
    """Each rank starts with the next one. All starting with rank 0 would make an incast there."""
    return [(group.rank + step) % group.size for step in range(1, group.size)]


async def reduce_to_heads(
    group: Group, x: Array, op: str, shares: dict[int, range], *, in_engines: bool
) -> Array:
    """Gives each head its share of the reduction of `x`, and the other ranks no elements."""
    own_share = shares.get(group.rank, NOTHING)
    if in_engines:
        return await switch.reduce_part(group, x, op, own_share)
    for peer in _others_in_turn(group):
        if peer in shares:
            group.start_send(peer, part_of(x, shares[peer]))
    own_part = part_of(x, own_share)
    if group.rank not in shares:
        return own_part
    operands = [own_part if peer == group.rank else await group.recv(peer) for peer in range(group.size)]
    return fold(op, operands)


async def spread_from_heads(
    group: Group, own_part: Array, shares: dict[int, range], *, in_engines: bool
) -> Array:
    """Gives every rank the parts of all heads, each in its share of one array."""
    whole = np.empty_like(own_part, shape=sum(map(len, shares.values())))
    if in_engines:
        # A share may have fewer bursts than there are planes, so each head starts on another.
        parts = await switch.parts_of_all(group, own_part, first_tree=group._key + group.rank)
        for head, share in shares.items():
            part_of(whole, share)[:] = parts[head]
        return whole
    if group.rank in shares:
        for peer in _others_in_turn(group):
            group.start_send(peer, own_part)
    for head, share in shares.items():
        part_of(whole, share)[:] = own_part if head == group.rank else await group.recv(head)
    return whole


async def recut(group: Group, own_part: Array, held: dict[int, range], wanted: dict[int, range]) -> Array:
    """Moves an array from one division among the ranks to another. What nobody holds is zeros.

    In domains of equal size the two divisions are the same, and nothing is sent.
    """
    own_held = held.get(group.rank, NOTHING)
    own_wanted = wanted.get(group.rank, NOTHING)
    result = np.zeros_like(own_part, shape=len(own_wanted))
    for peer in _others_in_turn(group):
        if leaving := _overlap(own_held, wanted.get(peer, NOTHING)):
            group.start_send(peer, part_of(own_part, leaving))
    for peer, span in held.items():
        if arriving := _overlap(own_wanted, span):
            is_own = peer == group.rank
            part = part_of(own_part, _overlap(own_held, own_wanted)) if is_own else await group.recv(peer)
            part_of(result, arriving)[:] = part
    return result


def _overlap(span: range, other: range) -> range:
    """The elements of `span` that are also in `other`, counted from the start of `span`."""
    return range(max(span.start, other.start) - span.start, min(span.stop, other.stop) - span.start)


def cut_among(ranks: Sequence[int], length: int) -> dict[int, range]:
    """A share of `length` elements for each rank, in this order."""
    return dict(zip(ranks, cut(length, len(ranks)), strict=True))


def cut(length: int, parts: int) -> list[range]:
    """Consecutive spans, whose lengths differ by one at most."""
    return [span_in(length, part, parts) for part in range(parts)]


def span_in(length: int, part: int, parts: int) -> range:
    """One of the spans of `cut`."""
    return range(length * part // parts, length * (part + 1) // parts)
