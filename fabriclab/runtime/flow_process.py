"""Stands in for all of a run's devices at `--fidelity flow`.

It answers the same requests as a `LogicalProcess`. So the clock, the faults, the managers and the verdicts
are the ones that frames have, and only what happens between them is different.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, assert_never

from fabriclab.core.errors import FabricError, PeerUnreachable, name_ranks
from fabriclab.core.events import FAULT, MANAGEMENT, TIMER, EventQueue, Timer, first_order
from fabriclab.core.failure import Failure
from fabriclab.core.units import NEVER
from fabriclab.flow.fluid import Fluid, Transfer
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.counters import Activity, Counters
from fabriclab.model.management import (
    DeviceSummary,
    FaultCommand,
    Notice,
    Pause,
    RankEnded,
    Report,
    SetHostLink,
    SetLink,
    SetLinkUp,
    Silent,
    Stepped,
    WatchStep,
)
from fabriclab.model.readings import PortReading, Reading
from fabriclab.model.tenancy import Hold
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.numerics import values
from fabriclab.runtime.protocol import (
    Answer,
    Finish,
    Grant,
    Inspect,
    Order,
    Pulse,
    RankStates,
    Read,
    Remove,
    Request,
    Revive,
    Setup,
    Silence,
    Status,
    Summaries,
    TakePulse,
)

# A connection tells the manager that its peer is silent after about this many RTTs.
_RTTS_TO_COMPLAIN = 16


class _RunningJob:
    task: asyncio.Task[None]

    def __init__(self, job: Job, ranks: AllRanks) -> None:
        self.job = job
        self.ranks = ranks
        self.has_ended = False


class FlowProcess:
    def __init__(self, network: FlowNetwork, job_set: JobSet, next_action: Callable[[], int]) -> None:
        """`next_action` says when the orchestrator next has something planned, such as a fault."""
        self._network = network
        self._wiring = network.wiring
        self._job_set = job_set
        self._next_action = next_action
        self._queue = EventQueue()
        self._fluid = Fluid(network)
        self._loop = VirtualLoop(self._queue, self._timer(1, lambda: None))  # type: ignore[abstract]
        self._stall_timer = self._timer(2, self._look_at_stalls)
        self._activity = Activity()
        self._reports: list[Report] = []
        self._commands_scheduled = 0
        self._latest_notice: Notice | None = None
        self._dead: set[int] = set()
        self._watched_steps: set[int] = set()
        self._complained_of: set[tuple[Transfer, int]] = set()
        self._jobs = [_RunningJob(job, self._ranks_of(job)) for job in job_set.jobs]
        self._job_on = {xpu: running for running in self._jobs for xpu in running.job.members}
        # Jobs start after whatever the faults and the managers do in the same instant.
        self._queue.push(0, first_order(TIMER, 0), self._start, None)

    def _timer(self, number: int, action: Callable[[], None]) -> Timer:
        return Timer(self._queue, first_order(TIMER, 0) + number, action)

    def _ranks_of(self, job: Job) -> AllRanks:
        def on_step(steps: int) -> None:
            self._activity.steps += job.ranks
            if steps in self._watched_steps and not job.background:
                self._watched_steps.remove(steps)
                self._reports.append(Stepped(self._queue.now, job.members[0], steps))

        traffic = Traffic(self._fluid, barred=self._job_set.xpus_of_others(job.xpus[0]))
        return AllRanks(traffic, job.members, on_step=on_step, undisturbed_until=self._undisturbed_until)

    def _undisturbed_until(self) -> int:
        is_alone = len(self._jobs) == 1 and not self._watched_steps and not self._reports
        return min(self._next_action(), self._queue.next_due) if is_alone else 0

    # Requests.

    def answer(self, request: Request) -> Answer:
        match request:
            case Grant():
                self._advance(request)
            case Setup() | Silence():
                pass
            case Revive():
                self._dead.remove(request.plan.number)
                self._network.resume_device(request.plan.number)
            case Inspect():
                return RankStates([])
            case TakePulse():
                # Flows cannot deadlock, so there is no need to hold background jobs and see.
                return Pulse(is_busy=True, wire_bytes=0)
            case Read():
                return self._summaries(self._living())
            case Remove():
                summaries = self._summaries(request.devices)
                self._dead.update(request.devices)
                for device in request.devices:
                    self._network.stop_device(device)
                return summaries
            case Finish():
                summaries = self._summaries(self._living())
                self._stop_jobs()
                return summaries
            case _:
                assert_never(request)
        return self._status()

    def _advance(self, grant: Grant) -> None:
        for order in grant.orders:
            kind = FAULT if isinstance(order.command, FaultCommand) else MANAGEMENT
            self._commands_scheduled += 1
            self._queue.push(order.time, first_order(kind, 0) + self._commands_scheduled, self._obey, order)
        while (now := self._next_due()) < grant.end:
            self._queue.now = now
            self._fluid.advance(now)
            self._queue.run_before(now + 1)
            self._activity.events += 1
            self._activity.news += 1
            self._run_jobs()
        # A device may be removed before the next grant, and flows must have moved on to that time.
        if self._next_action() <= grant.end:
            self._queue.now = grant.end
            self._fluid.now = grant.end

    def _next_due(self) -> int:
        fluid_due = self._fluid.next_change
        self._watch_stalls()
        return self._queue.now if self._loop.has_ready() else min(fluid_due, self._queue.next_due)

    def _status(self) -> Status:
        next_due = self._next_due()
        status = Status(
            next_due=next_due,
            has_work=next_due != NEVER and not all(each.has_ended for each in self._jobs),
            sent={},
            reports=self._reports,
            activity=self._activity.take(),
            logs=[],
            cuts={},
            counters=None,
            tapped=[],
        )
        self._reports = []
        return status

    def _obey(self, order: Order) -> None:
        command = order.command
        network = self._network
        if isinstance(command, SetLink):
            network.set_link(command.channel, command.settings)
        elif isinstance(command, SetLinkUp):
            network.set_link_up(command.channel, command.up)
        elif isinstance(command, SetHostLink):
            network.set_host_link(command)
        elif isinstance(command, Pause):
            network.stop_device(order.device)
            self._commands_scheduled += 1
            resume_order = first_order(FAULT, 0) + self._commands_scheduled
            self._queue.push(order.time + command.duration, resume_order, network.resume_device, order.device)
        elif isinstance(command, WatchStep):
            self._watched_steps.add(command.steps)
        elif isinstance(command, Hold):
            self._job_on[order.device].task.cancel()
        elif isinstance(command, Notice) and command is not self._latest_notice:
            self._latest_notice = command
            network.learn(command)
            if command.generation is not None:
                for running in self._jobs:
                    running.ranks.traffic.on_new_generation(command.network)
            self._fail_jobs_with_dead_ranks(command.dead_nodes)

    # Jobs.

    def _start(self, _: None) -> None:
        for running in self._jobs:
            running.task = self._loop.create_task(self._run(running))
        if self._latest_notice:
            self._fail_jobs_with_dead_ranks(self._latest_notice.dead_nodes)

    async def _run(self, running: _RunningJob) -> None:
        returned = await running.job.program.flow_main(running.ranks)
        self._end(running, returned or [None] * running.job.ranks, failure=None)

    def _run_jobs(self) -> None:
        with self._loop.as_running_loop():
            while self._loop.has_ready():
                self._loop.run_round()
        # No code of a user's runs here, so an error is fabriclab's own.
        for error in self._loop.unnoticed_errors():
            raise error

    def _end(self, running: _RunningJob, returned: Any, failure: Failure | None) -> None:
        running.has_ended = True
        packed = {id(value): values.pack(value) for value in {id(each): each for each in returned}.values()}
        for xpu, value in zip(running.job.members, returned, strict=True):
            if xpu not in self._dead:
                self._reports.append(RankEnded(self._queue.now, xpu, packed[id(value)], failure))

    def _fail(self, running: _RunningJob, error: FabricError) -> None:
        if not running.has_ended and hasattr(running, "task"):
            running.task.cancel()
            self._end(running, [None] * running.job.ranks, Failure.of(error))

    def _fail_jobs_with_dead_ranks(self, dead_nodes: dict[int, str]) -> None:
        for xpu, how in dead_nodes.items():
            if running := self._job_on.get(xpu):
                rank = running.job.members.index(xpu)
                self._fail(running, PeerUnreachable(f"the job depends on rank {rank}, but {how}", [rank]))

    def _stop_jobs(self) -> None:
        self._loop.cancel_tasks()
        self._run_jobs()
        self._loop.close()

    # Flows that have no path.

    def _stalls(self) -> list[tuple[_RunningJob, Transfer, int]]:
        return [
            (running, transfer, transfer.cut_since)
            for running in self._jobs
            for transfer in running.ranks.traffic.transfers
            if transfer.cut_since is not None and not running.has_ended
        ]

    def _complains_after(self) -> int:
        return _RTTS_TO_COMPLAIN * max(network.transport.rtt_ps for network in self._network.fabric.networks)

    def _watch_stalls(self) -> None:
        give_up = self._network.fabric.give_up
        deadlines = [
            since + (give_up if (transfer, since) in self._complained_of else self._complains_after())
            for _, transfer, since in self._stalls()
        ]
        if deadlines:
            self._stall_timer.set(max(self._queue.now, min(deadlines)))
        else:
            self._stall_timer.clear()

    def _look_at_stalls(self) -> None:
        now = self._queue.now
        for running, transfer, since in self._stalls():
            if now >= since + self._network.fabric.give_up:
                cut = transfer.cut_flows
                members = running.job.members
                ranks = sorted(
                    {members.index(xpu) for xpu in transfer.receivers[cut].tolist() if xpu in members}
                )
                self._fail(
                    running, PeerUnreachable(f"{name_ranks(ranks)} had no path for transport.give_up", ranks)
                )
            elif now >= since + self._complains_after() and (transfer, since) not in self._complained_of:
                self._complained_of.add((transfer, since))
                self._reports += [Silent(now, nic, nic) for nic in self._wiring.nics_of(0)]

    # What is read off the devices.

    def _living(self) -> list[int]:
        return [device for device in range(self._wiring.devices) if device not in self._dead]

    def _summaries(self, devices: list[int]) -> Summaries:
        self._fluid.settle_accounts()
        return Summaries([self._summary(device) for device in devices])

    def _summary(self, device: int) -> DeviceSummary:
        wiring = self._wiring
        name = wiring.device_name(device)
        if wiring.is_xpu(device):
            running = self._job_on.get(device)
            if running is None:
                return DeviceSummary(name, Counters())
            ranks = running.ranks
            return DeviceSummary(name, Counters(), steps=ranks.steps, algorithms=sorted(ranks.algorithms))
        address = wiring.address_of(device)
        transport = self._network.transport_at(address)
        ports = []
        for channel in wiring.channels_from(address):
            link = self._network.links[channel]
            in_flits = link.flit / (link.flit - link.flit_overhead) if link.flit else 1
            sent = round(self._fluid.carried[channel] * transport.full_frame / transport.mtu * in_flits)
            ports.append(PortReading(channel, sent_bytes=sent, rate=link.rate, delay=link.flight))
        counters = Counters(wire_bytes=sum(port.sent_bytes for port in ports))
        return DeviceSummary(name, counters, reading=Reading(ports))
