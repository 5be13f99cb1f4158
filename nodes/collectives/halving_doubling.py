"""log2(n) steps that halve, then double, what is sent. It moves as few bytes as a ring.

Partners lie a distance ahead and behind rather than across a hypercube, and each distance is half the
last, rounded up. That works for any number of ranks with no extra step.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives import tree
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


def distances(size: int) -> list[tuple[int, int]]:
    """For each halving step: the distance to the partner, and how many chunks a rank holds before it."""
    steps = []
    held = size
    while held > 1:
        distance = (held + 1) // 2
        steps.append((distance, held))
        held = distance
    return steps


def _own_first(group: Group, flat: Array) -> tuple[Array, list[int]]:
    """A copy that starts with this rank's chunk, and where each chunk starts in it."""
    starts = [chunk * len(flat) // group.size for chunk in range(2 * group.size + 1)]
    own = starts[group.rank]
    rotated_starts = [start - own for start in starts[group.rank : group.rank + group.size + 1]]
    return np.roll(flat, -own), rotated_starts


async def _halve(group: Group, chunks: Array, starts: list[int], op: str) -> None:
    """Leaves the reduction of this rank's own chunk first in `chunks`."""
    for distance, held in distances(group.size):
        group.start_send((group.rank + distance) % group.size, chunks[starts[distance] : starts[held]])
        arrived = await group.recv((group.rank - distance) % group.size)
        chunks[: len(arrived)] = fold(op, [chunks[: len(arrived)], arrived])


async def _double(group: Group, chunks: Array, starts: list[int]) -> Array:
    """Spreads the first chunk of every rank, and returns them all in rank order."""
    for distance, held in reversed(distances(group.size)):
        group.start_send((group.rank - distance) % group.size, chunks[: starts[held - distance]])
        chunks[starts[distance] : starts[held]] = await group.recv((group.rank + distance) % group.size)
    return np.roll(chunks, group.rank * len(chunks) // group.size)


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    chunks, starts = _own_first(group, x.reshape(-1))
    await _halve(group, chunks, starts, op)
    return (await _double(group, chunks, starts)).reshape(x.shape)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    chunks, starts = _own_first(group, x.reshape(-1))
    await _halve(group, chunks, starts, op)
    return chunks[: starts[1]].reshape(x.shape[1:]).copy()


async def allgather(group: Group, x: Array, state: None) -> Array:
    chunks, starts = _own_first(group, np.empty_like(x, shape=group.size * x.size))
    chunks[: x.size] = x.reshape(-1)
    return (await _double(group, chunks, starts)).reshape(group.size, *x.shape)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    chunk = await reduce_scatter(group, _in_equal_chunks(group, x), op, state)
    whole = await gather(group, chunk, root, state)
    return None if whole is None else whole.reshape(-1)[: x.size].reshape(x.shape)


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    chunks = _in_equal_chunks(group, x) if group.rank == root else None
    chunk = await scatter(group, chunks, root, state)
    whole = await allgather(group, chunk, state)
    return whole.reshape(-1)[: x.size].reshape(x.shape)


async def barrier(group: Group, state: None) -> None:
    await allgather(group, np.empty(0), state)


def _in_equal_chunks(group: Group, x: Array) -> Array:
    """A row for each rank, padded with zeros."""
    chunks = np.zeros_like(x, shape=(group.size, math.ceil(x.size / group.size)))
    chunks.reshape(-1)[: x.size] = x.reshape(-1)
    return chunks


# A binomial tree already halves what it scatters, and doubles what it gathers.
gather = tree.gather
scatter = tree.scatter
