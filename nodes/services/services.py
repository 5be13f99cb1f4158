"""Everything that a program can ask of its xPU."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import assert_never

from fabriclab.model.counters import Activity
from fabriclab.model.device import Context
from fabriclab.model.load import Load
from fabriclab.model.management import CollectiveCall, FlowsSoFar, Notice
from fabriclab.model.races import Findings
from fabriclab.nodes.hostlink import (
    Commands,
    Copied,
    Delivered,
    FromEngine,
    FromNic,
    Inbound,
    OfOneGeneration,
    Reduced,
    Unreachable,
)
from fabriclab.nodes.races.checker import RankChecker
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.memory import Memory
from fabriclab.nodes.services.base.networks import Networks
from fabriclab.nodes.services.base.processor import Processor
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.steps import Steps
from fabriclab.nodes.services.base.stopwatch import Stopwatch
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.nodes.services.base.waits import Waits
from fabriclab.nodes.services.host import HostClient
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
        self, context: Context, networks: Networks, loop: asyncio.AbstractEventLoop, activity: Activity
    ) -> None:
        progress = Progress(activity)
        sequencer = Sequencer()
        waits = Waits(loop, Stopwatch(context.queue))
        transfers = Transfers(context, networks, progress)
        memory = Memory(context.address, waits)
        self.context = context
        self.networks = networks
        self.activity = activity
        self.partition_key = context.fabric.tenancy.key(context.address)
        self.loop = loop
        self.waits = waits
        self.transfers = transfers
        self.outbox = Outbox(context, networks, transfers, waits)
        self.inbox = Inbox(transfers, waits, progress)
        self.memory = memory
        self.accesses = Accesses(transfers, waits, progress)
        target = self._target = RmaTarget(memory, transfers, sequencer, progress)
        self.loadstore = LoadStore(
            context,
            networks,
            memory=memory,
            accesses=self.accesses,
            sequencer=sequencer,
            refusals=target.refusals,
            progress=progress,
        )
        # These two are by network.
        self.reductions = [XpuReductions(network, waits, progress) for network in networks.attachments]
        self.pulls = [
            XpuPulls(memory, transfers, waits, progress, depth=_PULL_WINDOWS * network.transport.window)
            for network in networks.attachments
        ]
        self.host_fallback = HostFallback(context, transfers, waits, progress)
        # By network: what was in the engines when a drain last moved the trees.
        self._work_on_old_trees: list[list[object]] = [[] for _ in networks.attachments]
        self.shrinks = ShrinkClient(context, waits)
        self.host = HostClient(context, loop, waits)
        self.processor = Processor(context)
        self.steps = Steps(context, activity)
        # The collectives that the program called, each with the algorithm that ran it.
        self.algorithms: set[tuple[str, str]] = set()
        # A program that has a process of its own sets this, to wait until that process stands still.
        self.before_death: Callable[[], None] | None = None
        # A job of flows sets this, since it may be stopped before it returns.
        self.flows_so_far: Callable[[], FlowsSoFar] | None = None
        # These two are None unless the job looks for races.
        self.races: RankChecker | None = None
        self.findings: Findings | None = None
        if failover := networks.failover:
            waits.silence = "cannot be reached, directly or through a neighbour"
            failover.on_inbound = transfers.on_inbound
            failover.on_commands = self.loadstore.on_commands
            failover.on_delivered = transfers.on_delivered

    def report_to(self, races: RankChecker) -> None:
        self.races = self.inbox.races = races
        self.findings = races.findings
        self.loadstore.races = self._target.races = races.remote
        self.waits.on_end = races.remote.on_end

    def from_nic(self, network: Attachment, item: FromNic) -> None:
        if isinstance(item, OfOneGeneration) and item.generation != network.generation:
            return
        failover = self.networks.failover
        if isinstance(item, Inbound):
            receive = failover.receive if failover else self.transfers.on_inbound
            receive(item)
        elif isinstance(item, Delivered):
            if not (failover and failover.settle(item.receipt)):
                self.transfers.on_delivered(item.receipt)
        elif isinstance(item, Reduced):
            self.reductions[network.id].on_reduced(item)
        elif isinstance(item, Commands):
            receive_commands = failover.receive_commands if failover else self.loadstore.on_commands
            receive_commands(item)
        elif isinstance(item, Unreachable):
            # With other ways to try, it is the manager's notice of this that counts, which all xPUs get.
            if not failover:
                self.on_unreachable(item.peer)
        elif isinstance(item, Copied):
            self.transfers.on_inbound(item.burst, copied_by=network)
        elif isinstance(item, FromEngine):
            self.pulls[network.id].from_engine(item)
        else:
            assert_never(item)

    def on_unreachable(self, peer: int) -> None:
        for service in (self.transfers, self.outbox, self.accesses):
            service.on_unreachable(peer)

    def learn(self, notice: Notice) -> None:
        networks = self.networks
        network = networks.attachments[notice.network]
        if notice.is_planned and notice.engines != network.engines:
            self._on_trees_moving(network, notice.begun)
        network.learn(notice)
        self.waits.bad_links = [link for each in networks.attachments for link in each.bad_links]
        # Each network's manager tells of a death, and one may be ahead of the other.
        dead_nodes = {**self.waits.dead, **notice.dead_nodes}
        if dead_nodes != self.waits.dead:
            self.waits.learn_of_deaths(dead_nodes)
            self.host_fallback.on_deaths(dead_nodes)
        if networks.failover:
            networks.failover.on_notice(dead_nodes, is_planned=notice.is_planned)
        if notice.generation is not None:
            for service in (self.host_fallback, self.transfers, self.accesses):
                service.on_new_generation(network)
            self.pulls[network.id].on_new_generation()

    def _on_trees_moving(self, network: Attachment, begun: frozenset[int]) -> None:
        self.host_fallback.on_trees_moving(network, begun)
        self._work_on_old_trees[network.id] = self._work_in_engines(network)

    def _work_in_engines(self, network: Attachment) -> list[object]:
        return [
            *self.host_fallback.in_engines(network),
            *self.accesses.in_engines(network),
            *self.pulls[network.id].open_calls(),
        ]

    def add_load(self, load: Load, network: Attachment) -> None:
        retained = self.host_fallback.retained.values()
        load.collectives.update(each.key for each in retained if each.network is network)
        under_way = set(map(id, self._work_in_engines(network)))
        load.is_finishing |= not under_way.isdisjoint(map(id, self._work_on_old_trees[network.id]))
        if failover := self.networks.failover:
            load.is_finishing |= failover.is_finishing

    def note_call(self, call: CollectiveCall) -> None:
        self.waits.new_calls.append(call)
        self.context.runtime.activity.calls += 1
