"""Each rank sends only to the next. It moves the fewest bytes, in the most steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# A chain passes a tensor on in parts of this size, so that all its links work at once.
SEGMENT_BYTES = 32 * 2**10


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    pieces = np.array_split(x.reshape(-1), group.size)
    await _go_round(group, pieces, group.rank - 1, op)
    await _go_round(group, pieces, group.rank, None)
    return x


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    await _go_round(group, list(x.reshape(group.size, -1)), group.rank - 1, op)
    return np.array(x[group.rank])


async def allgather(group: Group, x: Array, state: None) -> Array:
    result = np.empty((group.size, *x.shape), x.dtype)
    result[group.rank] = x
    await _go_round(group, list(result.reshape(group.size, -1)), group.rank, None)
    return result


async def _go_round(group: Group, pieces: list[Array], first: int, op: str | None) -> None:
    """Sends the piece `first`, then each one that arrives, with its own share folded in by `op`."""
    size = group.size
    for step in range(size - 1):
        group.start_send((group.rank + 1) % size, pieces[(first - step) % size])
        arrived = await group.recv((group.rank - 1) % size)
        own = pieces[(first - step - 1) % size]
        own[:] = fold(op, [arrived, own]) if op else arrived


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    await _pass_along(group, x, root, None)
    return x


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    await _pass_along(group, x, (root + 1) % group.size, op)
    return x if group.rank == root else None


async def _pass_along(group: Group, x: Array, head: int, op: str | None) -> None:
    after = (group.rank + 1) % group.size
    before = (group.rank - 1) % group.size
    for segment in np.array_split(x.reshape(-1), x.nbytes // SEGMENT_BYTES or 1):
        if group.rank != head:
            arrived = await group.recv(before)
            segment[:] = fold(op, [arrived, segment]) if op else arrived
        if after != head:
            group.start_send(after, segment)


async def gather(group: Group, x: Array, root: int, state: None) -> Array | None:
    after = (group.rank + 1) % group.size
    before = (group.rank - 1) % group.size
    if group.rank == root:
        nearest_first = [x, *[await group.recv(before) for _ in range(group.size - 1)]]
        parts = [nearest_first[(root - rank) % group.size].reshape(-1) for rank in range(group.size)]
        return np.array(parts, x.dtype).reshape(group.size, *x.shape)
    group.start_send(after, x)
    for _ in range((group.rank - root - 1) % group.size):
        group.start_send(after, await group.recv(before))
    return None


async def scatter(group: Group, x: Array | None, root: int, state: None) -> Array:
    after = (group.rank + 1) % group.size
    before = (group.rank - 1) % group.size
    # The farthest rank's part goes first.
    for step in range(1, group.size - (group.rank - root) % group.size):
        group.start_send(after, await group.recv(before) if x is None else x[(root - step) % group.size, ...])
    return await group.recv(before) if x is None else x[root, ...].copy()


async def alltoall(group: Group, xs: list[Array], state: None) -> list[Array]:
    """Pairwise: in step s every rank sends to the one s ahead, so no link has two senders."""
    ys = list(xs)
    for step in range(1, group.size):
        after = (group.rank + step) % group.size
        before = (group.rank - step) % group.size
        group.start_send(after, xs[after])
        ys[before] = await group.recv(before)
    return ys


async def barrier(group: Group, state: None) -> None:
    await allgather(group, np.empty(0), state)
