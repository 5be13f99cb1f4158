"""Every rank sends straight to every rank that needs its data: one step, or two for a large allreduce."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives.moe import Dispatched, TokenRouting
from fabriclab.numerics.arithmetic import fold, weighted_sum
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# An alltoall. `hierarchical` passes its own to dispatch and combine.
_Exchange = Callable[["Group", list[Array], None], Awaitable[list[Array]]]

# Up to this many bytes from each rank in all, sending the whole tensor to everyone beats a second step.
ONE_STEP_BYTES = 64 * 2**10


async def alltoall(group: Group, xs: list[Array], state: None) -> list[Array]:
    # Each rank starts with the next one. All starting with rank 0 would make an incast there.
    for step in range(1, group.size):
        peer = (group.rank + step) % group.size
        group.start_send(peer, xs[peer])
    ys = []
    for peer in range(group.size):
        ys.append(np.copy(xs[peer]) if peer == group.rank else await group.recv(peer))
    return ys


async def allgather(group: Group, x: Array, state: None) -> Array:
    parts = await alltoall(group, [x.reshape(-1)] * group.size, state)
    return np.concatenate(parts, dtype=x.dtype).reshape(group.size, *x.shape)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    operands = await alltoall(group, list(x.reshape(group.size, -1)), state)
    return fold(op, operands).reshape(x.shape[1:])


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    flat = x.reshape(-1)
    if x.nbytes * (group.size - 1) <= ONE_STEP_BYTES:
        operands = await alltoall(group, [flat] * group.size, state)
        return fold(op, operands).reshape(x.shape)
    # A reduce_scatter and an allgather, on chunks that may differ in length by one element.
    own_chunk = fold(op, await alltoall(group, np.array_split(flat, group.size), state))
    chunks = await alltoall(group, [own_chunk] * group.size, state)
    return np.concatenate(chunks).reshape(x.shape)


async def gather(group: Group, x: Array, root: int, state: None) -> Array | None:
    if group.rank != root:
        group.start_send(root, x.reshape(-1))
        return None
    parts = [x.reshape(-1) if peer == root else await group.recv(peer) for peer in range(group.size)]
    return np.concatenate(parts, dtype=x.dtype).reshape(group.size, *x.shape)


async def scatter(group: Group, x: Array | None, root: int, state: None) -> Array:
    if x is None:
        return await group.recv(root)
    for step in range(1, group.size):
        peer = (root + step) % group.size
        group.start_send(peer, x[peer, ...])
    return x[root, ...].copy()


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    copies = np.broadcast_to(x, (group.size, *x.shape)) if group.rank == root else None
    return (await scatter(group, copies, root, state)).reshape(x.shape)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    parts = await gather(group, x.reshape(-1), root, state)
    return None if parts is None else fold(op, list(parts)).reshape(x.shape)


async def barrier(group: Group, state: None) -> None:
    await allgather(group, np.empty(0), state)


async def dispatch(
    group: Group,
    tokens: Array,
    experts: Array,
    num_experts: int,
    state: None,
    compress: str | None = None,
    exchange: _Exchange = alltoall,
) -> Dispatched:
    routing = TokenRouting(tokens, experts, num_experts, group.size, compress)
    records = [routing.records_for(peer) for peer in range(group.size)]
    return routing.unpack(group.rank, await exchange(group, records, state))


async def combine(
    group: Group, outputs: Array, got: Dispatched, weights: Array, state: None, exchange: _Exchange = alltoall
) -> Array:
    returned = await exchange(group, [outputs[rows] for rows in got._rows_by_source()], state)
    result = np.zeros_like(outputs, shape=(len(weights), outputs.shape[1]))
    for token, terms in got._terms(weights):
        rows = [returned[term.rank][term.row] for term in terms]
        result[token] = weighted_sum(rows, [term.weight for term in terms])
    return result
