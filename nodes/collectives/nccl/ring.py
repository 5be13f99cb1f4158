"""The library's rings. Each lane takes its share of a call round the ring of its own path."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives.in_domain import part_of, span_in
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.lane import Lane, library_of, run_lanes
from fabriclab.nodes.collectives.nccl.plan import CallPlan, plan_of_rings, plan_of_slices
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# Smaller messages keep their usual bursts, since a burst's latency would show in their time.
_LEAST_COARSE_MESSAGE = 2**19


class _Ring:
    """One rank's place on one lane."""

    def __init__(self, group: Group, number: int, plan: CallPlan) -> None:
        _, layout = library_of(group)
        order = layout.ring(number)
        self.lane = Lane(group, number, plan.pace)
        # This rank, the one that it receives from, and so on back to the one that it sends to.
        self.upstream: list[int] = np.roll(order[::-1], np.flatnonzero(order == group.rank)[0] + 1).tolist()
        self.before = self.upstream[1 % group.size]
        self.after = self.upstream[-1]

    async def go_round(self, chunk_of: Callable[[int], Array], op: str | None) -> None:
        """With `op`, each rank's chunk ends reduced at that rank. Without, it goes from there to all."""
        upstream = self.upstream
        first = 1 if op else 0
        for step in range(first, first + len(upstream) - 1):
            await self.lane.send([self.after], chunk_of(upstream[step]))
            arrived = await self.lane.recv(self.before)
            own = chunk_of(upstream[(step + 1) % len(upstream)])
            own[:] = fold(op, [arrived, own]) if op else arrived


async def _on_all_lanes(
    group: Group, plan: CallPlan, length: int, move: Callable[[_Ring, range], Awaitable[None]]
) -> None:
    """Cuts `length` elements among the lanes, and has each move its parts in turn."""
    networks = group._services.context.fabric.networks
    has_large_bursts = all(network.transport.bursts.are_large for network in networks)
    if has_large_bursts and plan.lanes > 1 and plan.message >= _LEAST_COARSE_MESSAGE:
        # The lanes send side by side, so their bursts together still spread evenly over the ports.
        group._coarseness = 2 * plan.lanes

    async def run_lane(number: int) -> None:
        ring = _Ring(group, number, plan)
        for part in range(plan.parts):
            await move(ring, span_in(length, number * plan.parts + part, plan.lanes * plan.parts))

    await run_lanes(group, plan, run_lane)


def _plan(group: Group, choice: Choice, size: int) -> CallPlan:
    nccl, layout = library_of(group)
    return plan_of_rings(nccl, layout.spread, choice, size)


async def allreduce(group: Group, x: Array, op: str, state: Choice) -> Array:
    flat = x.reshape(-1)

    async def loop(ring: _Ring, span: range) -> None:
        part = part_of(flat, span)

        def chunk_of(rank: int) -> Array:
            return part_of(part, span_in(len(span), rank, group.size))

        await ring.go_round(chunk_of, op)
        await ring.go_round(chunk_of, None)
        await ring.lane.copy_out()

    await _on_all_lanes(group, _plan(group, state, x.nbytes), x.size, loop)
    return x


async def _rows_round(group: Group, rows: Array, op: str | None, choice: Choice) -> None:
    """There is a row for each rank, and the lanes share its columns."""

    async def loop(ring: _Ring, span: range) -> None:
        await ring.go_round(lambda rank: part_of(rows[rank], span), op)
        await ring.lane.copy_out()

    await _on_all_lanes(group, _plan(group, choice, rows.nbytes), rows.shape[1], loop)


async def reduce_scatter(group: Group, x: Array, op: str, state: Choice) -> Array:
    await _rows_round(group, x.reshape(group.size, x.size // group.size), op, state)
    return np.copy(x[group.rank])


async def allgather(group: Group, x: Array, state: Choice) -> Array:
    rows = np.empty_like(x, shape=(group.size, x.size))
    rows[group.rank] = x.reshape(-1)
    await _rows_round(group, rows, None, state)
    return rows.reshape(group.size, *x.shape)


async def broadcast(group: Group, x: Array, root: int, state: Choice) -> Array:
    await _pass_along(group, x, root, None, state)
    return x


async def reduce(group: Group, x: Array, root: int, op: str, state: Choice) -> Array | None:
    await _pass_along(group, x, root, op, state)
    return x if group.rank == root else None


async def _pass_along(group: Group, x: Array, root: int, op: str | None, choice: Choice) -> None:
    """Each ring is a chain of slices, which starts at the root, or with `op` ends there."""
    nccl, layout = library_of(group)
    flat = x.reshape(-1)

    async def move(ring: _Ring, span: range) -> None:
        is_first = root == (ring.before if op else group.rank)
        is_last = root == (group.rank if op else ring.after)
        own = part_of(flat, span)
        if not is_first:
            arrived = await ring.lane.recv(ring.before)
            own[:] = fold(op, [arrived, own]) if op else arrived
        if is_last:
            await ring.lane.copy_out()
        else:
            await ring.lane.send([ring.after], own)

    await _on_all_lanes(group, plan_of_slices(nccl, layout.spread, choice, x.nbytes), x.size, move)
