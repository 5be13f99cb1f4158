"""A binomial tree: log2(n) steps, each with the whole tensor. Rank `root + p` has the place p in it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


# Below this, waiting for an acknowledgement costs more than sharing the link.
WORTH_WAITING_BYTES = 128 * 2**10


def _parent_and_children(group: Group, root: int) -> tuple[int | None, list[tuple[int, int]]]:
    """The parent's rank, and each child's rank with its distance d. That child heads up to d places."""
    place = (group.rank - root) % group.size
    if place == 0:
        parent = None
        subtree_size = group.size
    else:
        lowest_set_bit = place & -place
        parent = (group.rank - lowest_set_bit) % group.size
        subtree_size = min(lowest_set_bit, group.size - place)
    distances = [2**bit for bit in range((subtree_size - 1).bit_length())]
    return parent, [((group.rank + distance) % group.size, distance) for distance in distances]


async def broadcast(group: Group, x: Array, root: int, state: None) -> Array:
    parent, children = _parent_and_children(group, root)
    if parent is not None:
        x = (await group.recv(parent)).reshape(x.shape)
    for child, _ in reversed(children):
        # Large sends go one at a time, since sharing the link would hold up the biggest subtree.
        sent = group.start_send(child, x)
        if x.nbytes > WORTH_WAITING_BYTES:
            await sent
    return x


async def reduce(group: Group, x: Array, root: int, op: str, state: None) -> Array | None:
    parent, children = _parent_and_children(group, root)
    subtotals = [(await group.recv(child)).reshape(x.shape) for child, _ in children]
    total = fold(op, [x, *subtotals])
    if parent is None:
        return total
    group.start_send(parent, total)
    return None


async def gather(group: Group, x: Array, root: int, state: None) -> Array | None:
    parent, children = _parent_and_children(group, root)
    below = [await group.recv(child) for child, _ in children]
    subtree = np.concatenate([x.reshape(1, -1), *below], dtype=x.dtype)
    if parent is None:
        return np.roll(subtree, root, axis=0).reshape(group.size, *x.shape)
    group.start_send(parent, subtree)
    return None


async def scatter(group: Group, x: Array | None, root: int, state: None) -> Array:
    parent, children = _parent_and_children(group, root)
    if x is None:
        assert parent is not None
        subtree = await group.recv(parent)
    else:
        subtree = np.roll(x, -root, axis=0)
    for child, distance in reversed(children):
        group.start_send(child, subtree[distance : 2 * distance])
    return subtree[0, ...].copy()


async def allreduce(group: Group, x: Array, op: str, state: None) -> Array:
    total = await reduce(group, x, 0, op, state)
    return await broadcast(group, x if total is None else total, 0, state)


async def allgather(group: Group, x: Array, state: None) -> Array:
    whole = await gather(group, x, 0, state)
    if whole is None:
        whole = np.empty_like(x, shape=(group.size, *x.shape))
    return await broadcast(group, whole, 0, state)


async def reduce_scatter(group: Group, x: Array, op: str, state: None) -> Array:
    total = await reduce(group, x, 0, op, state)
    chunk = await scatter(group, total, 0, state)
    return chunk.reshape(x.shape[1:])


async def barrier(group: Group, state: None) -> None:
    await allreduce(group, np.empty(0), "sum", state)
