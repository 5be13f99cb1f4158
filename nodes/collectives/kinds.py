"""The collectives that there are, each with its traits and with the call that the built-in job checks.

To add one, declare it here and list it in `COLLECTIVES`, give `Group` the method that programs call, and
write a function of its name in the algorithms' files. `choice.py` refuses at import a collective that lacks
an algorithm which the automatic choice could name.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.nodes.checking.data import MovedData, ReductionData, reduction_data
from fabriclab.nodes.checking.moe import MoeLayer, routes_for
from fabriclab.nodes.collectives.collective import (
    MOE_TOP_K,
    Buffer,
    CallSpec,
    CheckedCall,
    Collective,
    token_shape,
)
from fabriclab.numerics.dtypes import FLOATS, REDUCIBLE, Array

_ANY_DTYPE = tuple(REDUCIBLE)
_EXPERTS_PER_RANK = 2


def _all_but_own_chunk(ranks: int) -> float:
    return (ranks - 1) / ranks


def _nothing() -> None:
    """The result of a rank that gets none."""


def _reduction_data(call: CallSpec) -> ReductionData:
    return reduction_data(
        seed=call.seed,
        step=call.step,
        ranks=call.group.size,
        count=call.count,
        dtype=call.dtype,
        op=call.op,
        is_blank=call.group._is_blank,
    )


def _moved_data(call: CallSpec, count: int) -> MovedData:
    """A different chunk of `count` elements for each pair of ranks."""
    return MovedData(
        seed=call.seed,
        step=call.step,
        count=count,
        dtype=call.dtype,
        chunks=call.group.size**2,
        is_blank=call.group._is_blank,
    )


def checked_routes(seed: int, step: int, *, ranks: int, tokens: int) -> tuple[Array, int]:
    """The experts that the tokens of every rank choose, and how many experts there are."""
    experts = _EXPERTS_PER_RANK * ranks
    top_k = min(MOE_TOP_K, experts)
    routes = routes_for(seed=seed, step=step, tokens=ranks * tokens, experts=experts, top_k=top_k, skew=0)
    return routes, experts


def _moe_layer(call: CallSpec) -> MoeLayer:
    group = call.group
    tokens, hidden = token_shape(call.count)
    routes, experts = checked_routes(call.seed, call.step, ranks=group.size, tokens=tokens)
    return MoeLayer(
        seed=call.seed,
        step=call.step,
        rank=group.rank,
        ranks=group.size,
        routes=routes,
        experts=experts,
        hidden=hidden,
        dtype=call.dtype,
        is_blank=group._is_blank,
    )


async def _checked_allreduce(call: CallSpec) -> CheckedCall:
    data = _reduction_data(call)
    x = data.input_of(call.group.rank)
    # Nobody else holds `x`, so this skips the copy that `Group.allreduce` makes.
    return CheckedCall(partial(call.group._reducing, ALLREDUCE, x, call.algo, op=call.op), data.result)


ALLREDUCE: Collective = Collective(
    name="allreduce",
    arguments=("x", "op"),
    buffer=Buffer.ONE_TENSOR,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=lambda ranks: 2 * (ranks - 1) / ranks,
    checked_call=_checked_allreduce,
)


async def _checked_reduce(call: CallSpec) -> CheckedCall:
    group = call.group
    data = _reduction_data(call)
    start = partial(group.reduce, data.input_of(group.rank), call.root, call.op, call.algo)
    return CheckedCall(start, data.result if group.rank == call.root else _nothing)


REDUCE = Collective(
    name="reduce",
    arguments=("x", "root", "op"),
    buffer=Buffer.ONE_TENSOR,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=lambda ranks: 1,
    checked_call=_checked_reduce,
)


async def _checked_broadcast(call: CallSpec) -> CheckedCall:
    data = _moved_data(call, call.count)
    start = partial(call.group.broadcast, data.chunk(call.group.rank), call.root, call.algo)
    return CheckedCall(start, partial(data.chunk, call.root))


BROADCAST = Collective(
    name="broadcast",
    arguments=("x", "root"),
    buffer=Buffer.ONE_TENSOR,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=lambda ranks: 1,
    checked_call=_checked_broadcast,
)


async def _checked_gather(call: CallSpec) -> CheckedCall:
    group = call.group
    data = _moved_data(call, call.count // group.size)
    start = partial(group.gather, data.chunk(group.rank), call.root, call.algo)
    every_chunk = partial(data.chunks, range(group.size))
    return CheckedCall(start, every_chunk if group.rank == call.root else _nothing)


GATHER = Collective(
    name="gather",
    arguments=("x", "root"),
    buffer=Buffer.A_CHUNK_FOR_EACH_RANK,
    dtypes=_ANY_DTYPE,
    is_personalised=True,
    is_uneven=False,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_gather,
)


async def _checked_scatter(call: CallSpec) -> CheckedCall:
    group = call.group
    data = _moved_data(call, call.count // group.size)
    x = data.chunks(range(group.size)) if group.rank == call.root else None
    return CheckedCall(partial(group.scatter, x, call.root, call.algo), partial(data.chunk, group.rank))


SCATTER = Collective(
    name="scatter",
    arguments=("x", "root"),
    buffer=Buffer.A_CHUNK_FOR_EACH_RANK,
    dtypes=_ANY_DTYPE,
    is_personalised=True,
    # Only the root passes an array.
    is_uneven=True,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_scatter,
)


async def _checked_allgather(call: CallSpec) -> CheckedCall:
    group = call.group
    data = _moved_data(call, call.count // group.size)
    start = partial(group.allgather, data.chunk(group.rank), call.algo)
    return CheckedCall(start, partial(data.chunks, range(group.size)))


ALLGATHER = Collective(
    name="allgather",
    arguments=("x",),
    buffer=Buffer.A_CHUNK_FOR_EACH_RANK,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_allgather,
)


async def _checked_reduce_scatter(call: CallSpec) -> CheckedCall:
    group = call.group
    data = _reduction_data(call)
    x = data.input_of(group.rank).reshape(group.size, -1)
    start = partial(group.reduce_scatter, x, call.op, call.algo)
    return CheckedCall(start, lambda: data.result().reshape(group.size, -1)[group.rank])


REDUCE_SCATTER = Collective(
    name="reduce_scatter",
    arguments=("x", "op"),
    buffer=Buffer.A_CHUNK_FOR_EACH_RANK,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_reduce_scatter,
)


async def _checked_alltoall(call: CallSpec) -> CheckedCall:
    """Rank r sends chunk `r * size + p` to rank p."""
    group = call.group
    size = group.size
    data = _moved_data(call, call.count // size)
    xs = [data.chunk(group.rank * size + peer) for peer in range(size)]
    arriving = range(group.rank, size * size, size)
    start = partial(group.alltoall, xs, call.algo)
    return CheckedCall(start, lambda: data.chunks(arriving).reshape(-1), np.concatenate)


ALLTOALL = Collective(
    name="alltoall",
    arguments=("xs",),
    buffer=Buffer.A_CHUNK_FOR_EACH_RANK,
    dtypes=_ANY_DTYPE,
    is_personalised=True,
    is_uneven=True,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_alltoall,
)


async def _checked_barrier(call: CallSpec) -> CheckedCall:
    return CheckedCall(partial(call.group.barrier, call.algo), _nothing)


BARRIER = Collective(
    name="barrier",
    arguments=(),
    buffer=Buffer.NOTHING,
    dtypes=_ANY_DTYPE,
    is_personalised=False,
    is_uneven=False,
    follows=None,
    bus_factor=_all_but_own_chunk,
    checked_call=_checked_barrier,
)


async def _checked_dispatch(call: CallSpec) -> CheckedCall:
    layer = _moe_layer(call)
    start = partial(call.group.dispatch, *layer.dispatch_arguments(), call.algo)
    return CheckedCall(start, layer.dispatched, layer.normalise_dispatched)


# nccl-tests has no dispatch or combine, so their bus bandwidth is taken to be their algorithm bandwidth.
DISPATCH = Collective(
    name="dispatch",
    arguments=("tokens", "experts", "num_experts"),
    buffer=Buffer.TOKENS,
    dtypes=_ANY_DTYPE,
    is_personalised=True,
    is_uneven=True,
    follows=None,
    bus_factor=lambda ranks: 1,
    checked_call=_checked_dispatch,
)


async def _checked_combine(call: CallSpec) -> CheckedCall:
    layer = _moe_layer(call)
    # A user's combine is given what the same file's dispatch returned.
    got = await call.group.dispatch(*layer.dispatch_arguments(), call.algo)
    return CheckedCall(
        start=lambda: call.group.combine(*layer.combine_arguments(got), call.algo),
        expected=layer.combined,
        normalise=layer.normalise_combined,
    )


COMBINE = Collective(
    name="combine",
    arguments=("outputs", "got", "weights"),
    buffer=Buffer.TOKENS,
    dtypes=FLOATS,
    is_personalised=True,
    is_uneven=True,
    follows=DISPATCH,
    bus_factor=lambda ranks: 1,
    checked_call=_checked_combine,
)

# A chaos campaign draws from these by position, so a new one goes last.
COLLECTIVES = {
    each.name: each
    for each in (
        ALLREDUCE,
        REDUCE,
        BROADCAST,
        GATHER,
        SCATTER,
        ALLGATHER,
        REDUCE_SCATTER,
        ALLTOALL,
        BARRIER,
        DISPATCH,
        COMBINE,
    )
}
_BY_LETTERS = {name.replace("_", ""): each for name, each in COLLECTIVES.items()}


def parse_collective(spelling: str) -> Collective:
    """Also takes the names of nccl-tests' programs, such as `all_reduce_perf`."""
    letters = spelling.lower().removesuffix("_perf").replace("_", "").replace("-", "")
    if letters not in _BY_LETTERS:
        raise ConfigError(f"'{spelling}' is not a collective; {suggest(spelling, COLLECTIVES)}")
    return _BY_LETTERS[letters]
