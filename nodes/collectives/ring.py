"""Each rank sends only to the next. It moves the fewest bytes, in the most steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# A chain passes a tensor on in parts of this size, so that all its links work at once.
SEGMENT_BYTES = 32 * 2**10
# Each send takes memory until it ends. So many fill even a path of 100 km at 400 Gb/s.
_SEGMENTS_UNDER_WAY = 2048


def _neighbours(group: Group) -> tuple[int, int]:
    """The rank that this one receives from, and the rank that it sends to."""
    return (group.rank - 1) % group.size, (group.rank + 1) % group.size


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    chunks = np.array_split(x.reshape(-1), group.size)
    # A reduce_scatter, and then an allgather.
    await _go_round(group, chunks, first=group.rank - 1, op=op)
    await _go_round(group, chunks, first=group.rank, op=None)
    return x


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    await _go_round(group, list(x.reshape(group.size, -1)), first=group.rank - 1, op=op)
    return np.copy(x[group.rank])


async def allgather(group: Group, x: Array, state: None) -> Array:
    result = np.empty_like(x, shape=(group.size, *x.shape))
    result[group.rank] = x
    await _go_round(group, list(result.reshape(group.size, -1)), first=group.rank, op=None)
    return result


async def _go_round(group: Group, chunks: list[Array], first: int, op: str | None) -> None:
    """Sends the chunk `first`, then each one that arrives, with its own share folded in by `op`."""
    size = group.size
    before, after = _neighbours(group)
    for step in range(size - 1):
        group.start_send(after, chunks[(first - step) % size])
        arrived = await group.recv(before)
        own = chunks[(first - step - 1) % size]
        own[:] = fold(op, [arrived, own]) if op else arrived


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    await _pass_along(group, x, head=root, op=None)
    return x


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    await _pass_along(group, x, head=(root + 1) % group.size, op=op)
    return x if group.rank == root else None


async def _pass_along(group: Group, x: Array, head: int, op: str | None) -> None:
    """A pipelined chain from the rank `head` round to the one before it."""
    before, after = _neighbours(group)
    sends: deque[Awaitable[None]] = deque()
    for segment in _segments_of(x.reshape(-1), max(1, x.nbytes // SEGMENT_BYTES)):
        if len(sends) == _SEGMENTS_UNDER_WAY:
            await sends.popleft()
        if group.rank != head:
            arrived = await group.recv(before)
            segment[:] = fold(op, [arrived, segment]) if op else arrived
        if after != head:
            sends.append(group.start_send(after, segment))


def _segments_of(flat: Array, count: int) -> Iterator[Array]:
    """Those of `np.array_split`, one at a time."""
    length, longer = divmod(len(flat), count)
    for number in range(count):
        start = number * length + min(number, longer)
        yield flat[start : start + (length + 1 if number < longer else length)]


async def gather(group: Group, x: Array, root: int, state: None) -> Array | None:
    before, after = _neighbours(group)
    if group.rank == root:
        nearest_first = [x, *[await group.recv(before) for _ in range(group.size - 1)]]
        parts = [nearest_first[(root - rank) % group.size].reshape(-1) for rank in range(group.size)]
        return np.concatenate(parts, dtype=x.dtype).reshape(group.size, *x.shape)
    group.start_send(after, x)
    for _ in range((group.rank - root - 1) % group.size):
        group.start_send(after, await group.recv(before))
    return None


async def scatter(group: Group, x: Array | None, root: int, state: None) -> Array:
    before, after = _neighbours(group)
    # The farthest rank's part goes first, so a rank passes on all that arrives but the last.
    if x is not None:
        for step in range(1, group.size):
            group.start_send(after, x[(root - step) % group.size, ...])
        return x[root, ...].copy()
    for _ in range((root - group.rank - 1) % group.size):
        group.start_send(after, await group.recv(before))
    return await group.recv(before)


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
