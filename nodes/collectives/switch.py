"""Collectives in the switches. Unlike the host algorithms, these talk to the xPU's own services."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.core.rng import stable_hash
from fabriclab.model.offload import Combine, Weighted
from fabriclab.nodes.collectives import fallback
from fabriclab.nodes.collectives.fallback import Offload
from fabriclab.nodes.collectives.moe import Dispatched, TokenRouting
from fabriclab.nodes.services.offload.pulls import Question, frame_sized
from fabriclab.numerics.arithmetic import weighted_sum
from fabriclab.numerics.dtypes import Array, name_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


async def _in_engines(group: Group, x: Array, op: str, wanted: range, purpose: str = "") -> Array:
    key = stable_hash(group._key, purpose)
    return await group._services.reductions.reduce(key, group._members, group._trees(), x, op, wanted)


async def _meet_in_engines(group: Group, purpose: str) -> None:
    """A reduction of nothing ends as soon as every member has joined it."""
    await _in_engines(group, np.empty(0, np.uint8), "sum", range(0), purpose)


async def _reduce(group: Group, x: Array, op: str, wanted: range) -> Array:
    return await fallback.reduction(group, x, op, wanted, partial(_in_engines, group, x, op, wanted))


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


async def barrier(group: Group, state: None) -> None:
    await _reduce(group, np.empty(0, np.uint8), "sum", range(0))


def _multicast(group: Group, x: Array, ranks: range | list[int]) -> None:
    others = [group._members[rank] for rank in ranks if rank != group.rank]
    if others:
        group._services.outbox.multicast(group._key, [tree.spanning(others) for tree in group._trees()], 0, x)


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    """All meet alongside. The root could otherwise end, and run ahead, without hearing from anyone."""

    async def in_switch() -> Array:
        if group.rank != root:
            return (await asyncio.gather(group.recv(root), _meet_in_engines(group, "agreement")))[0]
        _multicast(group, x, range(group.size))
        await _meet_in_engines(group, "agreement")
        return x.copy()

    async def on_hosts() -> Array:
        (data,), _ = await asyncio.gather(offload.inputs(0, range(root, root + 1)), offload.meet())
        return np.frombuffer(data, x.dtype)

    offload = Offload(group, x.nbytes, lambda _: x)
    return (await offload.run(in_switch, on_hosts)).reshape(x.shape)


async def allgather(group: Group, x: Array, state: None) -> Array:
    flat = x.reshape(-1)
    ranks = range(group.size)

    async def in_switch() -> list[Array]:
        _multicast(group, flat, ranks)
        return [flat if peer == group.rank else await group.recv(peer) for peer in ranks]

    async def on_hosts() -> list[Array]:
        return [np.frombuffer(data, x.dtype) for data in await offload.inputs(0, ranks)]

    offload = Offload(group, x.nbytes, lambda _: flat)
    return np.array(await offload.run(in_switch, on_hosts), x.dtype).reshape(group.size, *x.shape)


async def dispatch(
    group: Group, tokens: Array, experts: Array, num_experts: int, state: None, compress: str | None = None
) -> Dispatched:
    """Each token goes up once. A reduce_scatter of counts tells every rank how many to wait for."""
    routing = TokenRouting(tokens, experts, num_experts, group.size, compress)
    width = routing.records.shape[1]

    def bound_for(rank: int) -> Array:
        records: Array = routing.records[routing.bound_for(rank)]
        return records

    async def in_switch() -> list[Array]:
        counts = np.zeros(group.size, np.int32)
        homes = [sorted(set(row) - {-1, group.rank}) for row in routing.homes.tolist()]
        for ranks in homes:
            counts[ranks] += 1
        (expected,) = await _in_engines(group, counts, "sum", range(group.rank, group.rank + 1))
        for record, ranks in zip(routing.records, homes, strict=True):
            _multicast(group, record, ranks)
        arrived: list[list[Array]] = [[] for _ in range(group.size)]
        arrived[group.rank] = list(bound_for(group.rank))
        for _ in range(int(expected)):
            source, record = await group.recv_any()
            arrived[source].append(record)
        return [np.array(each, np.uint8) for each in arrived]

    async def on_hosts() -> list[Array]:
        return [np.frombuffer(data, np.uint8) for data in await offload.inputs(group.rank, range(group.size))]

    offload = Offload(group, routing.records.nbytes, bound_for)
    return routing.unpack(
        group.rank, [each.reshape(-1, width) for each in await offload.run(in_switch, on_hosts)]
    )


async def combine(group: Group, outputs: Array, got: Dispatched, weights: Array, state: None) -> Array:
    """Each rank opens its outputs, and for each of its own tokens has an engine fetch, weigh and add."""
    services = group._services
    hidden = outputs.shape[1]
    result = np.zeros((len(weights), hidden), outputs.dtype)
    by_source = [outputs[rows] for rows in got._rows_by_source()]
    windows = [stable_hash(group._key, "outputs for", source) for source in range(group.size)]

    def questions() -> Iterator[Question]:
        trees = group._trees()
        mine = windows[group.rank]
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

    async def in_switch() -> None:
        for window, rows in zip(windows, by_source, strict=True):
            services.memory.expose(window, rows)
        try:
            await _meet_in_engines(group, "opened")
            await services.pulls.ask(questions(), "combine", group._members)
            await _meet_in_engines(group, "fetched")
        finally:
            for window in windows:
                services.memory.withdraw(window)

    async def on_hosts() -> None:
        returned = [
            np.frombuffer(data, result.dtype) for data in await offload.inputs(group.rank, range(group.size))
        ]
        for token, terms in got._terms(weights):
            rows = [returned[rank][row * hidden :][:hidden] for rank, row, _ in terms]
            result[token] = weighted_sum(rows, [weight for *_, weight in terms])

    offload = Offload(group, outputs.nbytes, by_source.__getitem__)
    await offload.run(in_switch, on_hosts)
    return result
