"""What a thread block's steps take under `library: nccl`. A thread block is one of its channels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabriclab.core.units import wire_time
from fabriclab.model.nccl import Protocol
from fabriclab.nodes.collectives.nccl.lane import library_of, posting_scope
from fabriclab.nodes.collectives.nccl.plan import LINES, Pace
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


class LibraryCosts:
    def __init__(self, group: Group, protocol: Protocol) -> None:
        self._nccl, self._layout = library_of(group)
        self._protocol = protocol
        self._node = self._layout.node_of[group.rank]
        # An xPU's messages leave in the order in which they are posted. So a thread block does its own part
        # before it posts one, or a long message would hold up the short ones of other thread blocks.
        proxy = self._nccl.costs.proxy.of(protocol)
        posted = Pace(hop=0, across=proxy, copy=0, line=LINES[protocol], arrives_whole=False)
        self.scope = posting_scope(group, "msccl", lambda *_: posted)

    async def start(self) -> None:
        await pass_time(self._nccl.costs.start.of(self._protocol))

    async def move(self, data: Array) -> None:
        """For a step that does not send."""
        await pass_time(self._copy_time(data))

    async def send(self, peer: int, data: Array, tag: int) -> None:
        """Returns once the thread block is free again."""
        nccl = self._nccl
        copy = self._copy_time(data)
        head_start = 0
        if self._protocol is Protocol.SIMPLE:
            # It has no flags, so it leaves so late that its last byte does so when that has been written.
            rate = nccl.node_rate if self._layout.node_of[peer] == self._node else nccl.nic_rate
            head_start = max(0, copy - wire_time(data.nbytes, rate))
        await pass_time(nccl.costs.hop.of(self._protocol) + head_start)
        self.scope.start_send(peer, data, tag)
        await pass_time(copy - head_start)

    def _copy_time(self, data: Array) -> int:
        return wire_time(data.nbytes, self._nccl.costs.channel_rate.of(self._protocol))
