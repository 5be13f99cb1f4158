"""One checked call of each collective: its inputs, and what it must return, from the seed alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fabriclab.model.job import CollectiveProgram
from fabriclab.nodes.collectives.choice import REDUCING
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.checked_data import MovedData, ReductionData, reduction_data
from fabriclab.nodes.workloads.moe import Layer, routes_for
from fabriclab.numerics.dtypes import Array, item_size

MOE_HIDDEN = 1024
MOE_CHOICES = 4
_EXPERTS_PER_RANK = 2


class Case(NamedTuple):
    call: Callable[[], Awaitable[Any]]
    # None where the rank gets nothing.
    expected: Callable[[], Array | None]
    # Puts what the call returned in the form of `expected`.
    tidy: Callable[[Any], Any] = lambda got: got


async def case_for(job: CollectiveProgram, xpu: Xpu, step: int) -> Case:
    count = job.size // item_size(job.dtype)
    if job.collective in REDUCING:
        return _reducing(job, xpu, reduction_data(xpu._seed, step, xpu.size, count, job.dtype, job.op))
    if job.collective in ("dispatch", "combine"):
        return await _routing(job, xpu, step, count)
    if job.collective == "barrier":
        return Case(partial(xpu.barrier, job.algo), lambda: None)
    piece = count if job.collective == "broadcast" else count // xpu.size
    return _moving(job, xpu, MovedData(xpu._seed, step, piece, job.dtype, xpu.size**2))


def _reducing(job: CollectiveProgram, xpu: Xpu, data: ReductionData) -> Case:
    x = data.input_of(xpu.rank)
    if job.collective == "allreduce":
        # Nobody else has `x`, so it needs no copy.
        return Case(partial(xpu._reducing, "allreduce", x, job.algo, op=job.op), data.result)
    if job.collective == "reduce":
        return Case(
            partial(xpu.reduce, x, job.root, job.op, job.algo),
            lambda: data.result() if xpu.rank == job.root else None,
        )
    call = partial(xpu.reduce_scatter, x.reshape(xpu.size, -1), job.op, job.algo)
    return Case(call, lambda: data.result().reshape(xpu.size, -1)[xpu.rank])


def _moving(job: CollectiveProgram, xpu: Xpu, data: MovedData) -> Case:
    rank = xpu.rank
    size = xpu.size
    root = job.root
    algo = job.algo

    def everyones() -> Array:
        return data.pieces(range(size))

    if job.collective == "broadcast":
        return Case(partial(xpu.broadcast, data.piece(rank), root, algo), partial(data.piece, root))
    if job.collective == "gather":
        return Case(
            partial(xpu.gather, data.piece(rank), root, algo), everyones if rank == root else lambda: None
        )
    if job.collective == "scatter":
        return Case(
            partial(xpu.scatter, everyones() if rank == root else None, root, algo), partial(data.piece, rank)
        )
    if job.collective == "allgather":
        return Case(partial(xpu.allgather, data.piece(rank), algo), everyones)
    xs = [data.piece(rank * size + peer) for peer in range(size)]
    arriving = range(rank, size * size, size)
    return Case(partial(xpu.alltoall, xs, algo), lambda: data.pieces(arriving).reshape(-1), np.concatenate)


async def _routing(job: CollectiveProgram, xpu: Xpu, step: int, count: int) -> Case:
    """Each token has up to four of two experts a rank."""
    hidden = max(1, min(count, MOE_HIDDEN))
    experts = _EXPERTS_PER_RANK * xpu.size
    routes = routes_for(xpu._seed, step, xpu.size * (count // hidden), experts, min(MOE_CHOICES, experts), 0)
    layer = Layer(xpu, step, routes, experts, hidden, job.dtype, job.algo)
    if job.collective == "dispatch":
        return Case(layer.dispatch, layer.dispatched, layer.tidy_dispatched)
    # A user's combine is given what the same file's dispatch returned.
    return Case(partial(layer.combine, await layer.dispatch()), layer.combined, layer.tidy_combined)
