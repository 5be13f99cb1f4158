"""`hierarchical` across the domains of a fabric with two networks, for the collectives of whole tensors.

A tensor is cut into *segments*. Each goes through three stages: inside the domains, along the rails, and
inside the domains again. Several segments are under way at once, so both networks work at the same time.

Each stage is a collective of its own, among the ranks of one domain or the heads of one rail. One that the
engines fail is finished on the xPUs by those ranks alone, with the same bits, as `fallback.py` explains. The
input of such a stage may be asked for later, so no array is written to once a stage has had it.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fabriclab.core.units import SECOND, wire_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.burst_sizes import SEGMENT_COARSENESS
from fabriclab.model.settings import FabricPlan, NetworkPlan
from fabriclab.nodes.collectives import in_domain
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.choice import ALGORITHMS, IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.in_domain import NOTHING, EngineTurns, cut_among, part_of, span_in
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE, REDUCE_SCATTER
from fabriclab.nodes.collectives.rails import Rails, rails_for
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# A rail's share of a segment between two domains. It is the largest chunk of NCCL's NVLS tree.
SHARE_BYTES = 128 * 2**10
# Three for each stage, so that it always has the next waiting, and three for the latency between the stages.
SEGMENTS_IN_FLIGHT = 12
# Under large bursts, segments are merged into this many. The pipeline then takes longer to fill and drain.
_SEGMENTS_IN_LARGE_BURSTS = 64


def segments_of(rails: Rails, size: int) -> int:
    """A longer rail takes more steps, and so needs larger segments to hide their latency."""
    doublings = math.ceil(math.log2(len(rails.domains)))
    return max(1, math.ceil(size / (SHARE_BYTES * doublings * rails.count)))


def _may_merge_segments(fabric: FabricPlan, rails: Rails) -> bool:
    """Larger segments would hide a latency that those in flight do not, so there must be none."""
    if not all(network.transport.bursts.are_large for network in fabric.networks):
        return False
    doublings = math.ceil(math.log2(len(rails.domains)))
    outer = fabric.networks[NetworkId.SCALE_OUT]
    # A segment takes a step to its heads and one back, and up to two along a rail for each doubling.
    latency = 2 * _step_latency(fabric.networks[NetworkId.SCALE_UP]) + 2 * doublings * _step_latency(outer)
    in_flight = SEGMENTS_IN_FLIGHT * SHARE_BYTES * doublings
    return latency < wire_time(in_flight, outer.transport.path.fastest_rate)


def _step_latency(network: NetworkPlan) -> int:
    return network.software.step + network.tuning.host_latency + network.transport.rtt_ps // 2


class _Stage(NamedTuple):
    """The ranks of one domain or rail, and the algorithm that they would choose for a segment."""

    group: Group
    algorithm: str

    @property
    def in_engines(self) -> bool:
        return self.algorithm == IN_SWITCH


def _stage(group: Group, collective: Collective, size: int) -> _Stage:
    return _Stage(group, algorithm_of_stage(_fabric_of(group), group._members, collective, size))


def algorithm_of_stage(fabric: FabricPlan, members: Sequence[int], collective: Collective, size: int) -> str:
    return "direct" if len(members) == 1 else chooser_for(fabric, members).choose_own(collective, size)


def _fabric_of(group: Group) -> FabricPlan:
    return group._services.context.fabric


class _Pipeline:
    """One rank's part in one call. In its stages, `segment` tells the messages of the segments apart."""

    def __init__(self, group: Group, collective: Collective, size: int) -> None:
        """`size` is the whole buffer in bytes."""
        rails = rails_for(_fabric_of(group), group._members)
        neighbours = rails.neighbours(group.rank)
        rail = rails.rail_of(group.rank)
        self.rails = rails
        self.own_domain = rails.domain_of[group.rank]
        self._collective = collective
        self._size = size
        self._segments = segments_of(rails, size)
        # The heads of the own domain, by rail, as ranks of that domain.
        self._heads = [neighbours.index(head) for head in rails.heads[self.own_domain]]
        # The stages keep the algorithms of the segments that a library would cut.
        segment_bytes = size // self._segments
        if self._segments > _SEGMENTS_IN_LARGE_BURSTS and _may_merge_segments(_fabric_of(group), rails):
            self._segments = _SEGMENTS_IN_LARGE_BURSTS
            group._coarseness = SEGMENT_COARSENESS
        self._domain = _stage(group._subscope(neighbours, "domain"), collective, segment_bytes)
        self._turns = EngineTurns()
        self._rail: _Stage | None = None
        if rail is not None:
            heads = group._subscope(rails.on_rail(rail), "rail", rail)
            self._rail = _stage(heads, collective, segment_bytes // rails.count)

    async def run(self, length: int, move: Callable[[int, range], Awaitable[None]]) -> None:
        """Calls `move` with the number of each segment, and its span of `length` elements."""
        count = min(self._segments, max(1, length))

        async def lane(first: int) -> None:
            for segment in range(first, count, SEGMENTS_IN_FLIGHT):
                await move(segment, span_in(length, segment, count))

        if cost := self._offload_cost():
            await asyncio.sleep(cost / SECOND)
        await asyncio.gather(*map(lane, range(min(count, SEGMENTS_IN_FLIGHT))))

    def _offload_cost(self) -> int:
        """A library sets the engines up once for a call. It pays for the dearer of the two networks."""
        networks = _fabric_of(self._domain.group).networks
        costs = [0]
        if self._domain.in_engines:
            software = networks[NetworkId.SCALE_UP].software
            costs.append(software.of(software.offload, self._size))
        if self._rail and self._rail.in_engines:
            software = networks[NetworkId.SCALE_OUT].software
            costs.append(software.of(software.offload, self._size // self.rails.count))
        return max(costs)

    def own_share(self, length: int) -> range:
        """The part of a segment that this rank's rail carries."""
        return cut_among(self._heads, length).get(self._domain.group.rank, NOTHING)

    @property
    def is_head(self) -> bool:
        return self._rail is not None

    async def reduce_to_heads(self, segment: int, x: Array, op: str) -> Array:
        scope = self._domain.group._scope(segment, "to heads")
        shares = cut_among(self._heads, x.size)
        in_engines = self._domain.in_engines
        async with self._turns.of(segment) if in_engines else contextlib.nullcontext():
            return await in_domain.reduce_to_heads(scope, x, op, shares, in_engines=in_engines)

    async def spread_from_heads(self, segment: int, share: Array, length: int) -> Array:
        scope = self._domain.group._scope(segment, "from heads")
        shares = cut_among(self._heads, length)
        return await in_domain.spread_from_heads(scope, share, shares, in_engines=self._domain.in_engines)

    async def on_rail(self, segment: int, *arguments: Any) -> Any:
        """The call's own collective, among the heads of this rank's rail."""
        assert self._rail
        return await self._call(self._rail, segment, arguments)

    async def in_own_domain(self, segment: int, *arguments: Any) -> Any:
        """The call's own collective, among the ranks of this rank's domain."""
        return await self._call(self._domain, segment, arguments)

    def _call(self, stage: _Stage, segment: int, arguments: tuple[Any, ...]) -> Any:
        function = getattr(ALGORITHMS[stage.algorithm], self._collective.name)
        return function(stage.group._scope(segment), *arguments, state=None)

    # Allgather and reduce_scatter have a row for each rank. A domain's rows make a *block*, in which those of
    # the heads come first. All blocks are padded to one length, and each rail carries a share of each.

    def ranks_in_block(self, domain: int) -> list[int]:
        heads = self.rails.heads[domain]
        return heads + [rank for rank in self.rails.domains[domain] if rank not in heads]

    def share_of_block(self, columns: int) -> int:
        """The elements of a block that one rail carries."""
        return math.ceil(max(map(len, self.rails.domains)) * columns / self.rails.count)

    async def row_to_heads(self, segment: int, row: Array) -> Array:
        rows, shares = self._cuts_of_block(row.size)
        return await in_domain.recut(self._domain.group._scope(segment), row, held=rows, wanted=shares)

    async def row_from_heads(self, segment: int, share: Array, columns: int) -> Array:
        rows, shares = self._cuts_of_block(columns)
        return await in_domain.recut(self._domain.group._scope(segment), share, held=shares, wanted=rows)

    def _cuts_of_block(self, columns: int) -> tuple[dict[int, range], dict[int, range]]:
        """The own block by rows and by shares, each by the rank in the domain."""
        neighbours = self.rails.domains[self.own_domain]
        owners = [neighbours.index(rank) for rank in self.ranks_in_block(self.own_domain)]
        rows = cut_among(owners, len(owners) * columns)
        return rows, cut_among(self._heads, self.rails.count * self.share_of_block(columns))


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    pipeline = _Pipeline(group, ALLREDUCE, x.nbytes)
    flat = x.reshape(-1)
    result = np.empty_like(flat)

    async def move(segment: int, span: range) -> None:
        share = await pipeline.reduce_to_heads(segment, part_of(flat, span), op)
        if pipeline.is_head:
            share = await pipeline.on_rail(segment, share, op)
        part_of(result, span)[:] = await pipeline.spread_from_heads(segment, share, len(span))

    await pipeline.run(x.size, move)
    return result.reshape(x.shape)


async def barrier(group: Group, state: None) -> None:
    await allreduce(group, np.empty(0, np.uint8), "sum", state)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    """The root's domain reduces last, once its heads have taken in what the other domains hold."""
    pipeline = _Pipeline(group, REDUCE, x.nbytes)
    root_domain = pipeline.rails.domain_of[root]
    root_in_domain = pipeline.rails.neighbours(root).index(root)
    flat = x.reshape(-1)
    result = np.empty_like(flat)

    async def move_out(segment: int, span: range) -> None:
        share = await pipeline.reduce_to_heads(segment, part_of(flat, span), op)
        if pipeline.is_head:
            await pipeline.on_rail(segment, share, root_domain, op)

    async def move_in(segment: int, span: range) -> None:
        part = part_of(flat, span)
        if pipeline.is_head:
            share = part_of(part, pipeline.own_share(len(span)))
            share[:] = await pipeline.on_rail(segment, share.copy(), root_domain, op)
        total = await pipeline.in_own_domain(segment, part, root_in_domain, op)
        if group.rank == root:
            part_of(result, span)[:] = total

    await pipeline.run(x.size, move_in if pipeline.own_domain == root_domain else move_out)
    return result.reshape(x.shape) if group.rank == root else None


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    """The root's domain has each segment first, and its heads pass their shares on."""
    pipeline = _Pipeline(group, BROADCAST, x.nbytes)
    root_domain = pipeline.rails.domain_of[root]
    root_in_domain = pipeline.rails.neighbours(root).index(root)
    flat = x.reshape(-1)
    result = np.empty_like(flat)

    async def move_out(segment: int, span: range) -> None:
        part = await pipeline.in_own_domain(segment, part_of(flat, span), root_in_domain)
        part_of(result, span)[:] = part
        if pipeline.is_head:
            await pipeline.on_rail(segment, part_of(part, pipeline.own_share(len(span))), root_domain)

    async def move_in(segment: int, span: range) -> None:
        share = part_of(part_of(flat, span), pipeline.own_share(len(span)))
        if pipeline.is_head:
            share = await pipeline.on_rail(segment, share, root_domain)
        part_of(result, span)[:] = await pipeline.spread_from_heads(segment, share, len(span))

    await pipeline.run(x.size, move_out if pipeline.own_domain == root_domain else move_in)
    return result.reshape(x.shape)


async def allgather(group: Group, x: Array, state: None) -> Array:
    pipeline = _Pipeline(group, ALLGATHER, x.nbytes * group.size)
    domains = len(pipeline.rails.domains)
    result = np.empty_like(x, shape=(group.size, x.size))

    async def move(segment: int, span: range) -> None:
        shape = (pipeline.rails.count, domains, pipeline.share_of_block(len(span)))
        shares = await pipeline.row_to_heads(segment, part_of(x.reshape(-1), span))
        if pipeline.is_head:
            shares = await pipeline.on_rail(segment, shares)
        by_rail = await pipeline.spread_from_heads(segment, shares.reshape(-1), math.prod(shape))
        for domain in range(domains):
            ranks = pipeline.ranks_in_block(domain)
            block = by_rail.reshape(shape)[:, domain].reshape(-1)
            rows = block[: len(ranks) * len(span)].reshape(len(ranks), len(span))
            result[ranks, span.start : span.stop] = rows

    await pipeline.run(x.size, move)
    return result.reshape(group.size, *x.shape)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    pipeline = _Pipeline(group, REDUCE_SCATTER, x.nbytes)
    domains = len(pipeline.rails.domains)
    rows = x.reshape(group.size, -1)
    result = np.empty_like(x, shape=rows.shape[1])

    async def move(segment: int, span: range) -> None:
        share_length = pipeline.share_of_block(len(span))
        blocks = np.zeros_like(x, shape=(domains, pipeline.rails.count * share_length))
        for domain in range(domains):
            block = rows[pipeline.ranks_in_block(domain), span.start : span.stop]
            blocks[domain, : block.size] = block.reshape(-1)
        by_rail = blocks.reshape(domains, pipeline.rails.count, share_length).swapaxes(0, 1)
        shares = await pipeline.reduce_to_heads(segment, by_rail.flatten(), op)
        if pipeline.is_head:
            shares = await pipeline.on_rail(segment, shares.reshape(domains, share_length), op)
        part_of(result, span)[:] = await pipeline.row_from_heads(segment, shares, len(span))

    await pipeline.run(result.size, move)
    return result.reshape(x.shape[1:])
