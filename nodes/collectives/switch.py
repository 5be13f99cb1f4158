"""Collectives in the switches. Unlike the host algorithms, these talk to the xPU's own services."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.core.dtypes import Array, name_of
from fabriclab.core.offload import Combine, Weighted
from fabriclab.core.streams import stable_hash
from fabriclab.nodes.collectives.moe import Dispatched, Routing
from fabriclab.nodes.xpu.pulls import Question, frame_sized

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


async def _reduce(group: Group, x: Array, op: str, wanted: range, purpose: str = "") -> Array:
    key = stable_hash(group._key, purpose)
    return await group._services.reductions.reduce(key, group._members, group._trees(), x, op, wanted)


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    return (await _reduce(group, x, op, range(x.size))).reshape(x.shape)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    total = await _reduce(group, x, op, range(x.size if group.rank == root else 0))
    return total.reshape(x.shape) if group.rank == root else None


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    piece = x.size // group.size
    return (await _reduce(group, x, op, range(group.rank * piece, (group.rank + 1) * piece))).reshape(
        x.shape[1:]
    )


async def barrier(group: Group, state: None, purpose: str = "") -> None:
    """A reduction of nothing ends as soon as every member has joined it."""
    await _reduce(group, np.empty(0, np.uint8), "sum", range(0), purpose)


def _multicast(group: Group, x: Array, ranks: range | list[int]) -> None:
    others = [group._members[rank] for rank in ranks if rank != group.rank]
    if others:
        group._services.outbox.multicast(group._key, [tree.spanning(others) for tree in group._trees()], 0, x)


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    if group.rank != root:
        return (await group.recv(root)).reshape(x.shape)
    _multicast(group, x, range(group.size))
    return x


async def allgather(group: Group, x: Array, state: None) -> Array:
    _multicast(group, x.reshape(-1), range(group.size))
    parts = [x.reshape(-1) if peer == group.rank else await group.recv(peer) for peer in range(group.size)]
    return np.array(parts, x.dtype).reshape(group.size, *x.shape)


async def dispatch(
    group: Group, tokens: Array, experts: Array, num_experts: int, state: None, compress: str | None = None
) -> Dispatched:
    """Each token goes up once. A reduce_scatter of counts tells every rank how many to wait for."""
    routing = Routing(tokens, experts, num_experts, group.size, compress)
    counts = np.zeros(group.size, np.int32)
    homes = [sorted(set(row) - {-1, group.rank}) for row in routing.homes.tolist()]
    for ranks in homes:
        counts[ranks] += 1
    expected = await reduce_scatter(group, counts, "sum", state)
    for record, ranks in zip(routing.records, homes, strict=True):
        _multicast(group, record, ranks)
    arrived: list[list[Array]] = [[] for _ in range(group.size)]
    arrived[group.rank] = list(routing.records[routing.bound_for(group.rank)])
    for _ in range(int(expected)):
        source, record = await group.recv_any()
        arrived[source].append(record)
    width = routing.records.shape[1]
    return routing.unpack(group.rank, [np.array(each, np.uint8).reshape(-1, width) for each in arrived])


async def combine(group: Group, outputs: Array, got: Dispatched, weights: Array, state: None) -> Array:
    """Each rank opens its outputs, and for each of its own tokens has an engine fetch, weigh and add."""
    services, hidden = group._services, outputs.shape[1]
    result = np.zeros((len(weights), hidden), outputs.dtype)
    opened = {
        stable_hash(group._key, "outputs for", source): outputs[rows]
        for source, rows in enumerate(got._rows_by_source())
        if len(rows)
    }
    mine, trees = stable_hash(group._key, "outputs for", group.rank), group._trees()

    def questions() -> Iterator[Question]:
        for token, terms in got._terms(weights):
            engine = trees[token % len(trees)].nearest_engine(group._members[group.rank])
            for offset, part in frame_sized(result[token], services.context.fabric.transport.mtu):
                places = [
                    Weighted(group._members[rank], mine, row * hidden + offset, w) for rank, row, w in terms
                ]
                yield (
                    engine,
                    partial(Combine, count=len(part), dtype=name_of(result.dtype), terms=places),
                    part,
                )

    for window, rows in opened.items():
        services.memory.expose(window, rows)
    try:
        await barrier(group, state, "opened")
        await services.pulls.ask(questions(), "combine", group._members)
        await barrier(group, state, "fetched")
    finally:
        for window in opened:
            services.memory.withdraw(window)
    return result
