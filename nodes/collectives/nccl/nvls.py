"""NVLS, in which a node's switches add and multicast, and the NVLS tree, which joins such nodes.

The switches reach only the library's own buffers. So a call starts by copying its first chunks there, and
ends by copying its last ones back, while the copies between those overlap with the rest.

The NVLS tree cuts a tensor into segments. The switches reduce a share of each to every head, the heads of a
rail run the double tree, and the switches multicast what each head then has. Where the engines fail, the
node's ranks finish that stage themselves, as `fallback.py` explains.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.model.burst_sizes import SEGMENT_COARSENESS
from fabriclab.nodes.collectives import in_domain, switch
from fabriclab.nodes.collectives.in_domain import EngineTurns, cut, cut_among, part_of, span_in
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.lane import Lane, library_of
from fabriclab.nodes.collectives.nccl.plan import plan_of_nvls_tree, segments_in_flight, staging_time
from fabriclab.nodes.collectives.nccl.tree import up_and_down
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# So many overlap enough for each to be moved in coarse bursts.
_MANY_SEGMENTS = 16


async def _staged(group: Group, size: int, in_switches: Callable[[], Awaitable[Array]]) -> Array:
    nccl, layout = library_of(group)
    staging = staging_time(nccl, layout.spread, size)
    await pass_time(nccl.costs.nvls_start + staging)
    result = await in_switches()
    await pass_time(staging)
    return result


async def allreduce(group: Group, x: Array, op: str, state: Choice) -> Array:
    _, layout = library_of(group)
    if layout.spread.nodes == 1:
        return await _staged(group, x.nbytes, lambda: switch.allreduce(group, x, op, None))
    return await _staged(group, x.nbytes, _NvlsTree(group, x, op).run)


async def reduce_scatter(group: Group, x: Array, op: str, state: Choice) -> Array:
    return await _staged(group, x.nbytes, lambda: switch.reduce_scatter(group, x, op, None))


async def allgather(group: Group, x: Array, state: Choice) -> Array:
    return await _staged(group, x.nbytes * group.size, lambda: switch.allgather(group, x, None))


class _NvlsTree:
    """One rank's part in one allreduce."""

    def __init__(self, group: Group, x: Array, op: str) -> None:
        nccl, layout = library_of(group)
        rails = layout.rails
        neighbours = rails.neighbours(group.rank)
        networks = group._services.context.fabric.networks
        has_large_bursts = all(network.transport.bursts.are_large for network in networks)
        self._plan = plan_of_nvls_tree(nccl, layout.spread, x.nbytes, may_merge=has_large_bursts)
        self._window = segments_in_flight(nccl, layout.spread, self._plan)
        if has_large_bursts and self._plan.parts >= _MANY_SEGMENTS:
            group._coarseness = SEGMENT_COARSENESS
        self._group = group
        self._layout = layout
        self._x = x
        self._op = op
        self._rail = rails.rail_of(group.rank)
        self._node = group._subscope(neighbours, "node")
        # By rail, as ranks of the node.
        self._heads = [neighbours.index(head) for head in rails.heads[rails.domain_of[group.rank]]]
        self._turns = EngineTurns()
        self._result = np.empty_like(x, shape=x.size)

    async def run(self) -> Array:
        async def every_so_many(first: int) -> None:
            for segment in range(first, self._plan.parts, self._window):
                await self._move(segment)

        await asyncio.gather(*map(every_so_many, range(min(self._window, self._plan.parts))))
        return self._result.reshape(self._x.shape)

    async def _move(self, segment: int) -> None:
        span = span_in(self._x.size, segment, self._plan.parts)
        operands = part_of(self._x.reshape(-1), span)
        shares = cut_among(self._heads, len(span))
        to_heads = self._node._scope(segment, "to heads")
        async with self._turns.of(segment):
            share = await in_domain.reduce_to_heads(to_heads, operands, self._op, shares, in_engines=True)
        if self._rail is not None:
            # The engines' result may be asked for again, and so must not be written to.
            share = share.copy()
            await self._along_the_rail(self._rail, segment, share)
        from_heads = self._node._scope(segment, "from heads")
        whole = await in_domain.spread_from_heads(from_heads, share, shares, in_engines=True)
        part_of(self._result, span)[:] = whole

    async def _along_the_rail(self, rail: int, segment: int, share: Array) -> None:
        """Each of the two trees takes half."""

        async def in_tree(is_second: bool, half: range) -> None:
            lane = Lane(self._group, (segment, is_second), self._plan.pace)
            parents = self._layout.tree_of_heads(rail, is_second)
            await up_and_down(lane, parents, self._group.rank, [part_of(share, half)], self._op)

        await asyncio.gather(*map(in_tree, (False, True), cut(share.size, 2)))
