"""Everything that a program can ask of its xPU."""

from __future__ import annotations

import asyncio

from fabriclab.core.device import Context
from fabriclab.core.management import Call
from fabriclab.nodes.hostlink import Commands, Delivered, FromEngine, Inbound, LinkToNic, Reduced, ToXpu
from fabriclab.nodes.xpu.accesses import Accesses
from fabriclab.nodes.xpu.inbox import Inbox
from fabriclab.nodes.xpu.loadstore import LoadStore
from fabriclab.nodes.xpu.memory import Memory
from fabriclab.nodes.xpu.outbox import Outbox
from fabriclab.nodes.xpu.progress import Progress
from fabriclab.nodes.xpu.pulls import Pulls
from fabriclab.nodes.xpu.reductions import Reductions
from fabriclab.nodes.xpu.sequencer import Sequencer
from fabriclab.nodes.xpu.serving import Server
from fabriclab.nodes.xpu.transfers import Transfers
from fabriclab.nodes.xpu.waits import Waits


class Services:
    def __init__(self, context: Context, link: LinkToNic, loop: asyncio.AbstractEventLoop) -> None:
        transport = context.fabric.transport
        progress, sequencer = Progress(context.runtime.activity), Sequencer()
        self.context = context
        self.loop = loop
        self.waits = waits = Waits(loop)
        self.transfers = transfers = Transfers(link, transport.mtu, progress)
        self.outbox = Outbox(transfers, waits)
        self.inbox = Inbox(transfers, waits, progress)
        self.memory = memory = Memory(context.address, waits)
        self.accesses = Accesses(transfers, waits, progress)
        server = Server(memory, transfers, sequencer, progress)
        self.loadstore = LoadStore(link, memory, self.accesses, sequencer, server.refusals, progress)
        self.reductions = Reductions(context.address, link, transport.mtu, waits, progress)
        self.pulls = Pulls(memory, transfers, 2 * transport.window, waits, progress)
        self.step_times: list[int] = []
        # The collectives that the program called, each with the algorithm that ran it.
        self.algorithms: set[tuple[str, str]] = set()
        self._step_start = 0

    def from_nic(self, item: ToXpu) -> None:
        if isinstance(item, Inbound):
            self.transfers.on_inbound(item)
        elif isinstance(item, Delivered):
            self.transfers.on_delivered(item.receipt)
        elif isinstance(item, Reduced):
            self.reductions.on_reduced(item)
        elif isinstance(item, Commands):
            self.loadstore.on_commands(item)
        elif isinstance(item, FromEngine):
            self.pulls.from_engine(item)
        else:
            for service in (self.transfers, self.outbox, self.accesses, self.reductions):
                service.on_unreachable(item.peer)

    def note_call(self, call: Call) -> None:
        self.waits.new_calls.append(call)
        self.context.runtime.activity.calls += 1

    def start_step(self) -> None:
        self._step_start = self.context.queue.now

    def end_step(self) -> None:
        self.step_times.append(self.context.queue.now - self._step_start)
        self.start_step()
        self.context.runtime.activity.steps += 1
        self.context.runtime.activity.news += 1
