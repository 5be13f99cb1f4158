"""log2(n) steps that halve, then double, what is sent. It moves as few bytes as a ring.

Partners lie a distance ahead and behind rather than across a hypercube, and each distance is half the
last, rounded up. That works for any number of ranks with no extra step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives import tree
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


def distances(size: int) -> list[tuple[int, int]]:
    """Each distance, and the one before it."""
    steps = []
    while size > 1:
        steps.append(((size + 1) // 2, size))
        size = steps[-1][0]
    return steps


def _own_first(group: Group, flat: Array) -> tuple[Array, list[int]]:
    """A copy that starts with this rank's piece, and where each piece starts in it."""
    starts = [piece * len(flat) // group.size for piece in range(2 * group.size + 1)]
    own = starts[group.rank]
    return np.roll(flat, -own), [start - own for start in starts[group.rank : group.rank + group.size + 1]]


async def _halve(group: Group, pieces: Array, starts: list[int], op: str) -> None:
    for distance, held in distances(group.size):
        group.start_send((group.rank + distance) % group.size, pieces[starts[distance] : starts[held]])
        arrived = await group.recv((group.rank - distance) % group.size)
        pieces[: len(arrived)] = fold(op, [pieces[: len(arrived)], arrived])


async def _double(group: Group, pieces: Array, starts: list[int]) -> Array:
    """Spreads the first piece of every rank, and returns them all in rank order."""
    for distance, held in reversed(distances(group.size)):
        group.start_send((group.rank - distance) % group.size, pieces[: starts[held - distance]])
        pieces[starts[distance] : starts[held]] = await group.recv((group.rank + distance) % group.size)
    return np.roll(pieces, group.rank * len(pieces) // group.size)


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    pieces, starts = _own_first(group, x.reshape(-1))
    await _halve(group, pieces, starts, op)
    return (await _double(group, pieces, starts)).reshape(x.shape)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    pieces, starts = _own_first(group, x.reshape(-1))
    await _halve(group, pieces, starts, op)
    return pieces[: starts[1]].reshape(x.shape[1:]).copy()


async def allgather(group: Group, x: Array, state: None) -> Array:
    pieces, starts = _own_first(group, np.empty(group.size * x.size, x.dtype))
    pieces[: x.size] = x.reshape(-1)
    return (await _double(group, pieces, starts)).reshape(group.size, *x.shape)


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    piece = await reduce_scatter(group, _in_equal_pieces(group, x), op, state)
    whole = await gather(group, piece, root, state)
    return None if whole is None else whole.reshape(-1)[: x.size].reshape(x.shape)


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    piece = await scatter(group, _in_equal_pieces(group, x) if group.rank == root else None, root, state)
    return (await allgather(group, piece, state)).reshape(-1)[: x.size].reshape(x.shape)


async def barrier(group: Group, state: None) -> None:
    await allgather(group, np.empty(0), state)


def _in_equal_pieces(group: Group, x: Array) -> Array:
    pieces = np.zeros((group.size, -(-x.size // group.size)), x.dtype)
    pieces.reshape(-1)[: x.size] = x.reshape(-1)
    return pieces


# A binomial tree already halves what it scatters, and doubles what it gathers.
gather = tree.gather
scatter = tree.scatter
