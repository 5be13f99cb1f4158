"""One rank's thread blocks on one lane, and what all the library's algorithms do to start."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from fabriclab.core.units import wire_time
from fabriclab.model.nccl import NcclSettings
from fabriclab.nodes.collectives.nccl.layout import Layout, layout_for
from fabriclab.nodes.collectives.nccl.plan import CallPlan, Pace
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.nodes.services.sendrecv.flags import Posting
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


def library_of(group: Group) -> tuple[NcclSettings, Layout]:
    fabric = group._services.context.fabric
    assert fabric.nccl
    return fabric.nccl, layout_for(fabric, group._members)


async def run_lanes(group: Group, plan: CallPlan, run_lane: Callable[[int], Awaitable[None]]) -> None:
    await pass_time(plan.start)
    # A lone rank has no lanes, and so no slots to copy through.
    if group.size > 1:
        await asyncio.gather(*map(run_lane, range(plan.lanes)))


def posting_scope(group: Group, name: object, pace_of: Callable[[int, bool], Pace]) -> Group:
    """A scope whose sends cost what the library's do. `pace_of` takes a size, and if it leaves the node."""
    nccl, layout = library_of(group)

    def posting(peer: int, size: int) -> Posting:
        leaves_node = bool(layout.node_of[peer] != layout.node_of[group.rank])
        pace = pace_of(size, leaves_node)
        delay = pace.across if leaves_node else pace.hop
        if pace.arrives_whole:
            # It leaves so late that its last byte does so when the thread blocks have written that.
            rate = nccl.nic_rate if leaves_node else nccl.node_rate
            delay += max(0, pace.copy - wire_time(round(pace.on_the_wire(size)), rate))
        return Posting(pace.line, delay, is_proxied=leaves_node)

    scope = group._scope("nccl", repr(name))
    scope._posting = posting
    return scope


class Lane:
    def __init__(self, group: Group, name: object, pace: Pace) -> None:
        """Messages match only among lanes of the same `name`."""
        self._scope = posting_scope(group, name, lambda *_: pace)
        self._pace = pace

    async def send(self, peers: Iterable[int], data: Array, tag: int = 0) -> None:
        """Returns once the thread blocks are free again. They write to all the peers in one pass."""
        for peer in peers:
            self._scope.start_send(peer, data, tag)
        await pass_time(self._pace.turn)

    async def recv(self, peer: int, tag: int = 0) -> Array:
        return await self._scope.recv(peer, tag)

    async def copy_out(self) -> None:
        """Takes a message that is not passed on out of its slot. The cables are idle meanwhile."""
        await pass_time(self._pace.copy)
