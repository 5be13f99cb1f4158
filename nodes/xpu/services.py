"""Everything that a program can ask of its xPU."""

from __future__ import annotations

import asyncio

from fabriclab.core.device import Context
from fabriclab.nodes.hostlink import Delivered, Inbound, LinkToNic, Reduced, ToXpu
from fabriclab.nodes.xpu.accesses import Accesses
from fabriclab.nodes.xpu.mailbox import Mailbox
from fabriclab.nodes.xpu.memory import Memory
from fabriclab.nodes.xpu.offload import Offload
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.transfers import Transfers
from fabriclab.nodes.xpu.waits import Waits


class Services:
    def __init__(
        self, context: Context, link: LinkToNic, engines: list[int], loop: asyncio.AbstractEventLoop
    ) -> None:
        mtu = context.fabric.transport.mtu
        progress = Progress(context.runtime.activity)
        self.context = context
        self.loop = loop
        self.waits = waits = Waits(loop)
        self._transfers = transfers = Transfers(link, mtu)
        self.mailbox = Mailbox(transfers, waits, progress)
        self.memory = Memory(context.address, transfers, waits, progress)
        self.accesses = Accesses(transfers, waits, progress)
        self.offload = Offload(link, engines, mtu, waits, progress)
        self.step_ends: list[int] = []

    def from_nic(self, item: ToXpu) -> None:
        if isinstance(item, Inbound):
            self._transfers.on_inbound(item)
        elif isinstance(item, Delivered):
            self._transfers.on_delivered(item.receipt)
        elif isinstance(item, Reduced):
            self.offload.on_reduced(item)
        else:
            for service in (self._transfers, self.accesses, self.offload):
                service.on_unreachable(item.peer)

    def end_step(self) -> None:
        self.step_ends.append(self.context.queue.now)
        self.context.runtime.activity.steps += 1
        self.context.runtime.activity.news += 1
