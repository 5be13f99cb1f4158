"""Everything that a program can ask of its xPU."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import assert_never

from fabriclab.model.counters import Activity
from fabriclab.model.device import Context
from fabriclab.model.management import CollectiveCall, Notice
from fabriclab.nodes.hostlink import (
    Commands,
    Copied,
    Delivered,
    FromEngine,
    Inbound,
    LinkToNic,
    OfOneGeneration,
    Reduced,
    ToXpu,
    Unreachable,
)
from fabriclab.nodes.services.base.memory import Memory
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.steps import Steps
from fabriclab.nodes.services.base.stopwatch import Stopwatch
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.nodes.services.base.waits import Waits
from fabriclab.nodes.services.offload.host_fallback import HostFallback
from fabriclab.nodes.services.offload.pulls import XpuPulls
from fabriclab.nodes.services.offload.reductions import XpuReductions
from fabriclab.nodes.services.rma.initiator import Accesses
from fabriclab.nodes.services.rma.loadstore import LoadStore
from fabriclab.nodes.services.rma.sequencer import Sequencer
from fabriclab.nodes.services.rma.target import RmaTarget
from fabriclab.nodes.services.sendrecv.receive import Inbox
from fabriclab.nodes.services.sendrecv.send import Outbox
from fabriclab.nodes.services.shrink import ShrinkClient

# One call may have this many transport windows of pulls open.
_PULL_WINDOWS = 2


class Services:
    def __init__(
        self, context: Context, link: LinkToNic, loop: asyncio.AbstractEventLoop, activity: Activity
    ) -> None:
        transport = context.fabric.transport
        progress = Progress(activity)
        sequencer = Sequencer()
        waits = Waits(loop, Stopwatch(context.queue))
        transfers = Transfers(context, link, progress)
        memory = Memory(context.address, waits)
        self.context = context
        self.activity = activity
        self.partition_key = context.fabric.tenancy.key(context.address)
        self.loop = loop
        self.waits = waits
        self.transfers = transfers
        self.outbox = Outbox(context, transfers, waits)
        self.inbox = Inbox(transfers, waits, progress)
        self.memory = memory
        self.accesses = Accesses(transfers, waits, progress)
        target = RmaTarget(memory, transfers, sequencer, progress)
        self.loadstore = LoadStore(
            context,
            link,
            memory=memory,
            accesses=self.accesses,
            sequencer=sequencer,
            refusals=target.refusals,
            progress=progress,
        )
        self.reductions = XpuReductions(context, link, waits, progress)
        self.pulls = XpuPulls(memory, transfers, waits, progress, depth=_PULL_WINDOWS * transport.window)
        self.host_fallback = HostFallback(context, transfers, waits, progress)
        self.shrinks = ShrinkClient(context, waits)
        self.steps = Steps(context, activity)
        # The collectives that the program called, each with the algorithm that ran it.
        self.algorithms: set[tuple[str, str]] = set()
        # A program that has a process of its own sets this, to end that process when the xPU dies.
        self.before_death: Callable[[], None] | None = None

    def from_nic(self, item: ToXpu) -> None:
        if isinstance(item, OfOneGeneration) and item.generation != self.context.generation:
            return
        if isinstance(item, Inbound):
            self.transfers.on_inbound(item)
        elif isinstance(item, Delivered):
            self.transfers.on_delivered(item.receipt)
        elif isinstance(item, Reduced):
            self.reductions.on_reduced(item)
        elif isinstance(item, Commands):
            self.loadstore.on_commands(item)
        elif isinstance(item, Unreachable):
            for service in (self.transfers, self.outbox, self.accesses):
                service.on_unreachable(item.peer)
        elif isinstance(item, Copied):
            self.transfers.on_inbound(item.burst, copied=True)
        elif isinstance(item, FromEngine):
            self.pulls.from_engine(item)
        else:
            assert_never(item)

    def learn(self, notice: Notice) -> None:
        self.context.learn(notice)
        self.waits.bad_links = notice.bad_links
        if notice.dead_nodes != self.waits.dead:
            self.waits.learn_of_deaths(notice.dead_nodes)
            self.host_fallback.on_deaths(notice.dead_nodes)
        if notice.generation is not None:
            for service in (self.host_fallback, self.transfers, self.accesses, self.pulls):
                service.on_new_generation()

    def note_call(self, call: CollectiveCall) -> None:
        self.waits.new_calls.append(call)
        self.context.runtime.activity.calls += 1
