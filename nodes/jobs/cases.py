"""One checked call of each collective: its inputs, and what it must return, from the seed alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fabriclab.core.dtypes import Array, dtype_named, item_size
from fabriclab.core.streams import generator
from fabriclab.nodes.collectives.choice import REDUCING
from fabriclab.nodes.jobs.checked_data import MovedData, ReductionData
from fabriclab.nodes.jobs.spec import CollectiveProgram
from fabriclab.nodes.program.xpu import Xpu

MOE_HIDDEN = 1024
_EXPERTS_PER_RANK = 2
_CHOICES = 4


class Case(NamedTuple):
    call: Callable[[], Awaitable[Any]]
    # None where the rank gets nothing.
    expected: Callable[[], Array | None]
    # Puts what the call returned in the form of `expected`.
    tidy: Callable[[Any], Any] = lambda got: got


async def case_for(job: CollectiveProgram, xpu: Xpu, step: int) -> Case:
    count = job.size // item_size(job.dtype)
    if job.collective in REDUCING:
        return _reducing(job, xpu, ReductionData(xpu._seed, step, xpu.size, count, job.dtype, job.op))
    if job.collective in ("dispatch", "combine"):
        layer = _Layer(job, xpu, step, count)
        return layer.dispatching() if job.collective == "dispatch" else await layer.combining()
    if job.collective == "barrier":
        return Case(partial(xpu.barrier, job.algo), lambda: None)
    piece = count if job.collective == "broadcast" else count // xpu.size
    return _moving(job, xpu, MovedData(xpu._seed, step, piece, job.dtype, xpu.size**2))


def _reducing(job: CollectiveProgram, xpu: Xpu, data: ReductionData) -> Case:
    x = data.input_of(xpu.rank)
    if job.collective == "allreduce":
        return Case(partial(xpu.allreduce, x, job.op, job.algo), data.result)
    if job.collective == "reduce":
        return Case(
            partial(xpu.reduce, x, job.root, job.op, job.algo),
            lambda: data.result() if xpu.rank == job.root else None,
        )
    call = partial(xpu.reduce_scatter, x.reshape(xpu.size, -1), job.op, job.algo)
    return Case(call, lambda: data.result().reshape(xpu.size, -1)[xpu.rank])


def _moving(job: CollectiveProgram, xpu: Xpu, data: MovedData) -> Case:
    rank, size, root, algo = xpu.rank, xpu.size, job.root, job.algo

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


class _Layer:
    """Each token has up to four of two experts a rank. Expert e adds e mod 4 to it; weights are 1 or -1."""

    def __init__(self, job: CollectiveProgram, xpu: Xpu, step: int, count: int) -> None:
        hidden = max(1, min(count, MOE_HIDDEN))
        tokens, rng = count // hidden, generator(xpu._seed, "routing", step)
        self._job, self._xpu = job, xpu
        self._num_experts = experts = _EXPERTS_PER_RANK * xpu.size
        self._data = MovedData(xpu._seed, step, hidden, job.dtype, xpu.size * tokens, largest=25)
        # Steps that add up to less than a full turn give a token different experts.
        choices = min(_CHOICES, experts)
        steps = rng.integers(1, experts // choices, size=(xpu.size * tokens, choices), endpoint=True)
        self._routes = (rng.integers(experts, size=(len(steps), 1)) + steps.cumsum(axis=1)) % experts
        self._own = range(xpu.rank * tokens, (xpu.rank + 1) * tokens)
        self._weights = rng.choice([-1.0, 1.0], size=steps.shape)[self._own]

    def _dispatch(self) -> Awaitable[Any]:
        return self._xpu.dispatch(
            self._data.pieces(self._own), self._routes[self._own], self._num_experts, self._job.algo
        )

    def dispatching(self) -> Case:
        def expected() -> Array:
            token, slot = np.nonzero(self._routes // _EXPERTS_PER_RANK == self._xpu.rank)
            return _sorted_rows(self._data.pieces(token), self._routes[token, slot])

        return Case(self._dispatch, expected, lambda got: _sorted_rows(got.tokens, got.experts))

    async def combining(self) -> Case:
        job, dtype = self._job, dtype_named(self._job.dtype)
        # A user's combine is given what the same file's dispatch returned.
        got = await self._dispatch()
        outputs = (got.tokens.astype(np.float32) + got.experts[:, None] % 4).astype(dtype)

        def expected() -> Array:
            tokens = self._data.pieces(self._own).astype(np.float32)
            added = (self._weights * (self._routes[self._own] % 4)).sum(axis=1, keepdims=True)
            # Adding 0 turns -0 into 0, which is all that the order of these exact sums can change.
            total: Array = tokens * self._weights.sum(axis=1, keepdims=True) + added + 0.0
            return total.astype(dtype)

        return Case(
            partial(self._xpu.combine, outputs, got, self._weights, job.algo),
            expected,
            lambda y: y + dtype.type(0),
        )


def _sorted_rows(tokens: Array, experts: Array) -> Array:
    """Rows of the expert and the token's bytes, in an order that does not depend on the algorithm."""
    columns = (np.asarray(experts, np.int64)[:, None], np.asarray(tokens))
    rows = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in columns], axis=1)
    return rows[sorted(range(len(rows)), key=lambda row: rows[row].tobytes())]
