"""The library's double binary tree. Slices are added on their way up, and the sums come down behind them."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fabriclab.nodes.collectives.in_domain import cut, part_of
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.lane import Lane, library_of, run_lanes
from fabriclab.nodes.collectives.nccl.layout import NO_PARENT
from fabriclab.nodes.collectives.nccl.plan import plan_of_slices, tree_of_lane
from fabriclab.numerics.arithmetic import fold
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

_UP = 0
_DOWN = 1


async def allreduce(group: Group, x: Array, op: str, state: Choice) -> Array:
    nccl, layout = library_of(group)
    plan = plan_of_slices(nccl, layout.spread, state, x.nbytes)
    flat = x.reshape(-1)
    slices = [part_of(flat, span) for span in cut(x.size, plan.lanes * plan.parts)]

    async def run_lane(number: int) -> None:
        parents = layout.tree(*tree_of_lane(layout.spread, number))
        own_slices = slices[number * plan.parts : (number + 1) * plan.parts]
        await up_and_down(Lane(group, number, plan.pace), parents, group.rank, own_slices, op)

    await run_lanes(group, plan, run_lane)
    return x


async def up_and_down(lane: Lane, parents: Array, rank: int, slices: Sequence[Array], op: str) -> None:
    """Leaves the reduction in each slice. Some of a block's threads work upwards, and the rest downwards."""
    parent = int(parents[rank])
    children = np.flatnonzero(parents == rank).tolist()

    async def upwards() -> None:
        for own in slices:
            own[:] = fold(op, [own, *[await lane.recv(child, _UP) for child in children]])
            if parent == NO_PARENT:
                await lane.send(children, own, _DOWN)
            else:
                await lane.send([parent], own, _UP)

    async def downwards() -> None:
        for own in slices:
            own[:] = await lane.recv(parent, _DOWN)
            if children:
                await lane.send(children, own, _DOWN)
            else:
                await lane.copy_out()

    if parent == NO_PARENT:
        await upwards()
    else:
        await asyncio.gather(upwards(), downwards())
