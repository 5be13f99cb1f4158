"""In-network collectives, as with SHARP or NVLS: the switches' engines reduce and multicast.

Unlike the other algorithms, these talk to the xPU's own services. Each has a second form that runs on the
xPUs if the engines fail it, which `fallback.py` explains.
"""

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
from fabriclab.nodes.collectives.moe import NO_EXPERT, Dispatched, TokenRouting
from fabriclab.nodes.services.offload.pulls import Question, frame_sized
from fabriclab.numerics.arithmetic import weighted_sum
from fabriclab.numerics.dtypes import Array, elements_of, name_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


async def _in_engines(group: Group, x: Array, op: str, wanted: range, purpose: str = "") -> Array:
    """The `wanted` elements of a reduction. `purpose` tells the reductions of one collective apart."""
    key = stable_hash(group._key, purpose)
    reductions = group._services.reductions[group._network.id]
    return await reductions.reduce(key, group._members, group._trees(), x, op, wanted, group._coarseness)


async def _meet_in_engines(group: Group, purpose: str) -> None:
    """A reduction of nothing ends as soon as every member has joined it."""
    await _in_engines(group, np.empty(0, np.uint8), "sum", range(0), purpose)


async def reduce_part(group: Group, x: Array, op: str, wanted: range) -> Array:
    """The `wanted` elements of the flat reduction. Each rank may want others, or none."""
    return await fallback.reduction(group, x, op, wanted, partial(_in_engines, group, x, op, wanted))


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    return (await reduce_part(group, x, op, range(x.size))).reshape(x.shape)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    total = await reduce_part(group, x, op, range(x.size if group.rank == root else 0))
    return total.reshape(x.shape) if group.rank == root else None


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    chunk = x.size // group.size
    own_chunk = range(group.rank * chunk, (group.rank + 1) * chunk)
    return (await reduce_part(group, x, op, own_chunk)).reshape(x.shape[1:])


async def barrier(group: Group, state: None) -> None:
    await reduce_part(group, np.empty(0, np.uint8), "sum", range(0))


def _multicast(group: Group, x: Array, ranks: range | list[int], first_tree: int | None = None) -> None:
    others = [group._nics[rank] for rank in ranks if rank != group.rank]
    if others:
        trees = [tree.spanning(others) for tree in group._trees()]
        group._services.outbox.multicast(group._key, trees, 0, x, first_tree, group._coarseness)


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    """A barrier runs alongside. The root could otherwise end, and run ahead, without hearing from anyone."""

    async def in_switch() -> Array:
        if group.rank != root:
            arrived, _ = await asyncio.gather(group.recv(root), _meet_in_engines(group, "agreement"))
            return arrived
        _multicast(group, x, range(group.size))
        await _meet_in_engines(group, "agreement")
        return x.copy()

    async def on_hosts() -> Array:
        inputs, _ = await asyncio.gather(offload.fetch_inputs(0, range(root, root + 1)), offload.barrier())
        return elements_of(inputs[0], x.dtype)

    offload = Offload(group, x.nbytes, lambda _: x)
    return (await offload.run(in_switch, on_hosts)).reshape(x.shape)


async def allgather(group: Group, x: Array, state: None) -> Array:
    parts = await parts_of_all(group, x.reshape(-1))
    return np.concatenate(parts, dtype=x.dtype).reshape(group.size, *x.shape)


async def parts_of_all(group: Group, flat: Array, first_tree: int | None = None) -> list[Array]:
    """Every rank's array, by rank. They may differ in length."""
    ranks = range(group.size)

    async def in_switch() -> list[Array]:
        _multicast(group, flat, ranks, first_tree)
        return [flat if peer == group.rank else await group.recv(peer) for peer in ranks]

    async def on_hosts() -> list[Array]:
        return [elements_of(data, flat.dtype) for data in await offload.fetch_inputs(0, ranks)]

    offload = Offload(group, flat.nbytes, lambda _: flat)
    return await offload.run(in_switch, on_hosts)


async def dispatch(
    group: Group, tokens: Array, experts: Array, num_experts: int, state: None, compress: str | None = None
) -> Dispatched:
    """Each token is sent once, as a multicast. A reduce_scatter of counts tells ranks how many they get."""
    routing = TokenRouting(tokens, experts, num_experts, group.size, compress)
    width = routing.records.shape[1]

    async def in_switch() -> list[Array]:
        counts = np.zeros(group.size, np.int32)
        receivers = [sorted(set(row) - {NO_EXPERT, group.rank}) for row in routing.expert_ranks.tolist()]
        for ranks in receivers:
            counts[ranks] += 1
        (expected,) = await _in_engines(group, counts, "sum", range(group.rank, group.rank + 1))
        for record, ranks in zip(routing.records, receivers, strict=True):
            _multicast(group, record, ranks)
        arrived: list[list[Array]] = [[] for _ in range(group.size)]
        arrived[group.rank] = list(routing.records_for(group.rank))
        for _ in range(int(expected)):
            source, record = await group.recv_any()
            arrived[source].append(record)
        return [np.stack(each) if each else routing.records[:0] for each in arrived]

    async def on_hosts() -> list[Array]:
        inputs = await offload.fetch_inputs(group.rank, range(group.size))
        return [elements_of(data, np.uint8) for data in inputs]

    offload = Offload(group, routing.records.nbytes, routing.records_for)
    by_source = await offload.run(in_switch, on_hosts)
    return routing.unpack(group.rank, [each.reshape(-1, width) for each in by_source])


async def combine(group: Group, outputs: Array, got: Dispatched, weights: Array, state: None) -> Array:
    """Each rank exposes its outputs as windows. An engine fetches, weighs and adds the rows of each token."""
    services = group._services
    hidden = outputs.shape[1]
    result = np.zeros_like(outputs, shape=(len(weights), hidden))
    by_source = [outputs[rows] for rows in got._rows_by_source()]
    windows = [stable_hash(group._key, "outputs for", source) for source in range(group.size)]

    def requests() -> Iterator[Question]:
        trees = group._trees()
        own_window = windows[group.rank]
        for token, terms in got._terms(weights):
            engine = trees[token % len(trees)].nearest_engine(group._nics[group.rank])
            for offset, part in frame_sized(result[token], group._network.transport.mtu):
                operands = [
                    Weighted(group._nics[term.rank], own_window, term.row * hidden + offset, term.weight)
                    for term in terms
                ]
                request = partial(Combine, count=len(part), dtype=name_of(result.dtype), terms=operands)
                yield engine, request, part

    async def in_switch() -> None:
        for window, rows in zip(windows, by_source, strict=True):
            services.memory.expose(window, rows)
        try:
            # No row may be fetched before its window is exposed, or after it is withdrawn.
            await _meet_in_engines(group, "opened")
            await services.pulls[group._network.id].ask(requests(), "combine", group._members)
            await _meet_in_engines(group, "fetched")
        finally:
            for window in windows:
                services.memory.withdraw(window)

    async def on_hosts() -> None:
        inputs = await offload.fetch_inputs(group.rank, range(group.size))
        returned = [elements_of(data, result.dtype) for data in inputs]
        for token, terms in got._terms(weights):
            rows = [returned[term.rank][term.row * hidden : (term.row + 1) * hidden] for term in terms]
            result[token] = weighted_sum(rows, [term.weight for term in terms])

    offload = Offload(group, outputs.nbytes, by_source.__getitem__)
    await offload.run(in_switch, on_hosts)
    return result
