"""Answers the clock's requests, and obeys the commands of faults and managers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import assert_never

import numpy as np

from fabriclab.core.events import FAULT, MANAGEMENT, TIMER, EventQueue, Timer, first_order
from fabriclab.flow.fluid import Fluid
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.counters import Activity
from fabriclab.model.load import Load
from fabriclab.model.management import (
    FaultCommand,
    Notice,
    Pause,
    Report,
    SetHostLink,
    SetLink,
    SetLinkUp,
    SetSpeed,
    SetSwitch,
    WatchStep,
)
from fabriclab.model.settings import HostLinkPlan
from fabriclab.model.tenancy import Hold
from fabriclab.nodes.job import JobSet
from fabriclab.runtime.flow_process.jobs import Jobs
from fabriclab.runtime.flow_process.readings import Readings
from fabriclab.runtime.flow_process.stalls import Stalls
from fabriclab.runtime.protocol import (
    Answer,
    Finish,
    Grant,
    Inspect,
    Order,
    Poll,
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


class FlowProcess:
    def __init__(
        self,
        network: FlowNetwork,
        job_set: JobSet,
        *,
        host_links: Mapping[int, HostLinkPlan],
        next_action: Callable[[], int],
        routed_as: Fluid | None = None,
    ) -> None:
        """`next_action` says when the orchestrator next has something planned, such as a fault."""
        self._network = network
        self._wiring = network.wiring
        self._next_action = next_action
        self._queue = EventQueue()
        self._fluid = Fluid(network, routed_as)
        self._activity = Activity()
        self._reports: list[Report] = []
        self._orders = itertools.count(1)
        self._latest_notice: Notice | None = None
        self._jobs = Jobs(
            self._fluid,
            job_set,
            queue=self._queue,
            make_timer=self._timer,
            activity=self._activity,
            report=self._reports.append,
            undisturbed_until=self._undisturbed_until,
        )
        self._stalls = Stalls(
            self._fluid,
            self._jobs,
            make_timer=self._timer,
            activity=self._activity,
            report=self._reports.append,
        )
        self._channels_to_xpus = np.array(
            [to_xpu for _, to_xpu in map(self._wiring.host_channels, self._wiring.nics)]
        )
        self._payload_reported = 0
        self._readings = Readings(self._fluid, self._jobs, host_links)
        # Jobs start after whatever the faults and the managers do in the same instant.
        self._queue.push(0, first_order(TIMER, 0), self._jobs.start, None)

    def _timer(self, action: Callable[[], None]) -> Timer:
        return Timer(self._queue, first_order(TIMER, 0) + next(self._orders), action)

    def _undisturbed_until(self) -> int:
        """The orchestrator plans a fault of a step only once it has heard of that step."""
        if len(self._jobs.running) > 1 or self._reports:
            return 0
        return min(self._next_action(), self._queue.next_due)

    # Requests.

    def answer(self, request: Request) -> Answer:
        match request:
            case Grant():
                self._advance(request)
            case Setup() | Silence():
                pass
            case Revive():
                self._revive(request.plan.number)
            case Inspect():
                return RankStates([])
            case TakePulse():
                # Flows cannot deadlock, so there is no need to hold background jobs and see.
                return Pulse(is_busy=True, wire_bytes=0)
            case Poll():
                # Flows have no frames to overtake each other, so no connection is reported for a hold.
                return Load(
                    busy_channels=set(request.channels.intersection(self._fluid.channels_in_use())),
                    is_finishing=any(each.ranks.traffic.is_finishing for each in self._jobs.running),
                )
            case Read():
                return Summaries(self._readings.of_the_living(request.now))
            case Remove():
                summaries = self._readings.remove(request.devices)
                for device in request.devices:
                    self._network.kill(device)
                return Summaries(summaries)
            case Finish():
                summaries = self._readings.of_the_living(request.now)
                self._jobs.stop()
                return Summaries(summaries)
            case _:
                assert_never(request)
        return self._status()

    def algorithms_on(self, xpu: int) -> set[tuple[str, str]]:
        """Each collective that this xPU's job has called, with the algorithm that ran it."""
        return self._jobs.job_on[xpu].ranks.algorithms

    def _revive(self, device: int) -> None:
        self._readings.revive(device)
        # An xPU or a NIC that has restarted takes no part in the job.
        if not self._wiring.is_xpu(device) and self._wiring.is_switch(self._wiring.address_of(device)):
            self._network.revive(device)

    def _advance(self, grant: Grant) -> None:
        for order in grant.orders:
            kind = FAULT if isinstance(order.command, FaultCommand) else MANAGEMENT
            self._queue.push(order.time, first_order(kind, 0) + next(self._orders), self._obey, order)
        while (now := self._next_due()) < grant.end:
            self._queue.now = now
            self._fluid.advance(now)
            self._queue.run_before(now + 1)
            self._activity.events += 1
            self._activity.news += 1
            self._jobs.run()
        # A device may be removed before the next grant, and flows must have moved on to that time.
        self._queue.now = max(self._queue.now, grant.end)
        self._fluid.now = self._queue.now

    def _next_due(self) -> int:
        fluid_due = self._fluid.next_change
        self._stalls.watch()
        return self._queue.now if self._jobs.are_ready else min(fluid_due, self._queue.next_due)

    def _status(self) -> Status:
        next_due = self._next_due()
        reports = self._reports.copy()
        self._reports.clear()
        payload = int(self._fluid.carried[self._channels_to_xpus].sum())
        self._activity.payload += payload - self._payload_reported
        self._payload_reported = payload
        return Status(
            next_due=next_due,
            # With nothing due, a job waits for a stalled host link, which only the orchestrator can release.
            has_work=not all(each.has_ended for each in self._jobs.running),
            sent={},
            reports=reports,
            activity=self._activity.take(),
            logs=[],
            cuts={},
            counters=None,
            tapped=[],
            has_moving_flows=any(len(transfer.moving) for transfer in self._fluid.transfers),
        )

    def _obey(self, order: Order) -> None:
        command = order.command
        network = self._network
        if isinstance(command, SetLink):
            self._readings.before_link_changes(command.channel)
            network.set_link(command.channel, command.settings)
        elif isinstance(command, SetLinkUp):
            self._readings.on_light(command)
            network.set_link_up(command.channel, command.up)
        elif isinstance(command, SetHostLink):
            self._readings.on_host_link(command)
            network.set_host_link(command)
        elif isinstance(command, SetSwitch):
            network.set_switch(order.device, command.settings)
        elif isinstance(command, SetSpeed):
            network.set_speed(order.device, order.time, command)
        elif isinstance(command, Pause):
            self._readings.on_pause(order.device, command.duration)
            network.pause(order.device)
            resume_order = first_order(FAULT, 0) + next(self._orders)
            self._queue.push(order.time + command.duration, resume_order, network.resume, order.device)
        elif isinstance(command, WatchStep):
            self._jobs.watched_steps.add(command.steps)
        elif isinstance(command, Hold):
            self._jobs.hold(order.device)
        elif isinstance(command, Notice) and command is not self._latest_notice:
            # Every xPU is sent the same notice, and one copy serves them all.
            self._latest_notice = command
            if command.is_planned and command.engines != network.engines[command.network]:
                for running in self._jobs.running:
                    running.ranks.traffic.on_trees_moving(command.network)
            network.learn(command)
            self._stalls.learn(command)
            self._jobs.learn(command)
