"""Runs some devices on one event queue. Whether others run elsewhere makes no difference to them.

This is the logical process of conservative parallel simulation. It runs only as far as the orchestrator's
clock grants, which is never past the earliest time at which anything from another process could arrive. What
its devices send to another process gathers in an outbox, with the order that it would have had here, so it
ties in the same way wherever it lands (see `core.events`).
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, assert_never

from msgspec.structs import replace

from fabriclab.core.events import (
    ARRIVAL,
    FAULT,
    MANAGEMENT,
    Channel,
    DirectChannel,
    EventQueue,
    Handler,
    first_order,
    sender_of,
)
from fabriclab.model.channels import reverse_of
from fabriclab.model.counters import Activity, Counters, total
from fabriclab.model.device import Device
from fabriclab.model.frames import Frame, LinkSignal
from fabriclab.model.load import Load
from fabriclab.model.management import FaultCommand, Pause, RankEnded, Report
from fabriclab.model.settings import NicPlan, SwitchPlan, XpuPlan
from fabriclab.model.tenancy import Hold
from fabriclab.nodes.nic.nic import Nic
from fabriclab.nodes.races.checker import JobChecker
from fabriclab.nodes.xpu.device import XpuDevice
from fabriclab.runtime.event_filter import EventFilter
from fabriclab.runtime.logs import DeviceLog
from fabriclab.runtime.protocol import (
    Answer,
    Arrival,
    Finish,
    Grant,
    Inspect,
    LogLine,
    Order,
    Plan,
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
    Tapped,
)
from fabriclab.runtime.sampler import Sampler
from fabriclab.runtime.stdout_capture import StdoutCapture
from fabriclab.switchd.switch import Switch

_MAX_LOG_LINES = 20_000
_SECONDS_BETWEEN_COUNTS = 0.25


class _RemoteChannel:
    """A channel whose receiver is in another worker."""

    __slots__ = ("_order", "_outboxes", "_worker")

    def __init__(self, outboxes: dict[int, list[Arrival]], worker: int, order: int) -> None:
        self._outboxes = outboxes
        self._worker = worker
        self._order = order

    def post(self, time: int, item: Any) -> None:
        self._order += 1
        self._outboxes.setdefault(self._worker, []).append((time, self._order, item))


class LogicalProcess:
    def __init__(self, setup: Setup, running: Callable[[int | None], None] = lambda _: None) -> None:
        self.queue = EventQueue()
        self.activity = Activity()
        # What the last window sent to other workers; the caller empties it.
        self.outboxes: dict[int, list[Arrival]] = {}
        self._running = running
        self._setup = setup
        self._log = DeviceLog(setup.verbosity)
        self._reports: list[Report] = []
        # By channel: the handler at its receiving end, and its sending end if both are in this process.
        self._receivers: dict[int, Handler] = {}
        self._direct: dict[int, DirectChannel] = {}
        self._commands_scheduled = 0
        # Everything before this time has been run.
        self._reached = 0
        self._filter = EventFilter(self.queue)
        self._incarnations: dict[int, int] = {}
        # The number of the device that is being built, to which `connect` gives its channels.
        self._building = 0
        self._logs: list[LogLine] = []
        self._log_room = _MAX_LOG_LINES if setup.keep_logs else 0
        # By incoming channel: the order of the last item from another worker.
        self._accepted: dict[int, int] = {}
        # By dead worker: what `_accepted` had for its channels, until that has been reported.
        self._cuts: dict[int, dict[int, int]] = {}
        self.devices: dict[int, Device] = {}
        self._counters_due = 0.0 if setup.standing else math.inf
        self._printing = StdoutCapture(self._keep_printed)
        self._sampler = Sampler() if setup.keep_logs else None
        self._tapped: list[Tapped] = []
        # By the name of each job that looks for races. All its ranks are then in this process.
        self.race_checkers = {job.name: JobChecker(job.members) for job in setup.job_set.jobs if job.races}
        self._add(setup.devices)
        self._for_programs = contextlib.ExitStack()
        if setup.standing and setup.job_set.runs_user_code:
            self._for_programs.enter_context(self._printing.captured())

    def _add(self, plans: list[Plan]) -> None:
        for plan in plans:
            self._building = plan.number
            device = self._build(plan)
            self.devices[plan.number] = device
            if self._sampler:
                self._sampler.watch(plan.number, device)
            if self._setup.tapped and isinstance(device, Nic | Switch):
                for port in device.ports:
                    if port.channel in self._setup.tapped:
                        port.tap(self._tap)
        for number, channel in self._direct.items():
            if number in self._receivers:
                channel.receive = self._receivers[number]

    def _build(self, plan: Plan) -> Device:
        match plan:
            case XpuPlan():
                return XpuDevice(self, plan, self._setup.fabric, self._setup.job_set, self.race_checkers)
            case NicPlan():
                return Nic(self, plan, self._setup.fabric)
            case SwitchPlan():
                return Switch(self, plan, self._setup.fabric)
            case _:
                assert_never(plan)

    def _tap(self, time: int, channel: int, item: Frame | LinkSignal) -> None:
        # It keeps a copy, since the devices further on write to a frame.
        self._tapped.append((time, channel, replace(item)))

    def connect(self, channel: int, receive: Handler) -> Channel:
        self._receivers[reverse_of(channel)] = receive
        self._filter.receivers[reverse_of(channel)] = self._building
        order = first_order(ARRIVAL, channel, self.incarnation(self._building))
        if channel in self._setup.remote:
            return _RemoteChannel(self.outboxes, self._setup.remote[channel], order)
        self._direct[channel] = DirectChannel(self.queue, order)
        return self._direct[channel]

    def incarnation(self, device: int) -> int:
        return self._incarnations.get(device, 0)

    def report(self, report: Report) -> None:
        self._reports.append(report)
        if isinstance(report, RankEnded):
            self._printing.end_lines()

    def log(self, device: str, level: str, event: str, **fields: object) -> None:
        self._log.write(level, event, device, self.queue.now, fields)
        if level == "info":
            self._keep(device, event, fields)

    def _keep_printed(self, rank: int | None, stream: str, line: str) -> None:
        source = "a program" if rank is None else f"rank {rank}"
        self._keep(source, "printed", {"text": line, "stream": stream})

    def _keep(self, device: str, event: str, fields: dict[str, object]) -> None:
        if self._log_room:
            self._log_room -= 1
            self._logs.append((self.queue.now, device, event, fields))

    def running(self, rank: int | None) -> None:
        self._printing.rank = rank
        self._running(rank)

    def accept(self, arrivals: list[Arrival]) -> None:
        for time, order, item in arrivals:
            channel = sender_of(order)
            self._accepted[channel] = order
            self._schedule(time, order, self._receivers[channel], item)

    def forsake(self, worker: int) -> None:
        """Notes how much of a dead worker's sending got here, so that a replay can stop it there too."""
        channels = (reverse_of(channel) for channel, far in self._setup.remote.items() if far == worker)
        self._cuts[worker] = {channel: self._accepted.get(channel, 0) for channel in channels}

    def _schedule(self, time: int, order: int, handler: Handler, item: object) -> None:
        if time < self._reached:
            raise RuntimeError(f"{type(item).__name__} arrived for {time} ps, but {self._reached} has passed")
        self.queue.push(time, order, handler, item)

    def answer(self, request: Request) -> Answer:
        match request:
            case Grant():
                self._advance(request)
            case Setup():
                # The constructor has done its work.
                pass
            case Revive():
                self._revive(request)
            case Silence():
                self._filter.silenced |= dict.fromkeys(request.devices, request.since)
                self._filter.cuts |= request.cuts
            case Inspect():
                return self._rank_states()
            case TakePulse():
                return self._pulse(self._own(request.devices))
            case Poll():
                return self._load(request)
            case Read():
                return self._summaries(self.devices, request.now)
            case Remove():
                return self._remove(self._own(request.devices))
            case Finish():
                return self._finish(request.now)
            case _:
                assert_never(request)
        return self._status()

    def _revive(self, request: Revive) -> None:
        """The device starts at the request's time, and not at that of this process's last event."""
        self._incarnations[request.plan.number] = request.incarnation
        last_event = self.queue.now
        self.queue.now = request.now
        self._add([request.plan])
        self.queue.now = last_event

    def _own(self, numbers: list[int]) -> list[int]:
        return [number for number in numbers if number in self.devices]

    def _rank_states(self) -> RankStates:
        xpus = [device for device in self._unsilenced(self.devices) if isinstance(device, XpuDevice)]
        states = [xpu.rank_state() for xpu in xpus]
        return RankStates([state for state in states if state])

    def _pulse(self, numbers: list[int]) -> Pulse:
        devices = self._unsilenced(numbers)
        return Pulse(
            is_busy=any(device.is_busy for device in devices if isinstance(device, XpuDevice | Nic)),
            wire_bytes=sum(device.counters.wire_bytes for device in devices),
        )

    def _load(self, poll: Poll) -> Load:
        load = Load()
        fabric = self._setup.fabric
        for number, device in self.devices.items():
            if number in self._filter.silenced:
                continue
            if isinstance(device, XpuDevice):
                device.add_load(load, poll.network)
            elif isinstance(device, Nic | Switch) and fabric.network_of(device.address) == poll.network:
                for endpoint in device.endpoints:
                    endpoint.add_load(load)
                asked = (port for port in device.ports if port.channel in poll.channels)
                load.busy_channels.update(port.channel for port in asked if port.is_busy_at(poll.now))
            else:
                continue
            load.is_paused |= self._filter.is_paused(number)
        return load

    def _unsilenced(self, numbers: Iterable[int]) -> list[Device]:
        return [self.devices[number] for number in numbers if number not in self._filter.silenced]

    def _summaries(self, numbers: Iterable[int], now: int) -> Summaries:
        """As of `now`, since the queue's clock stands at its last event, which depends on the placement."""
        summaries = []
        last_event = self.queue.now
        self.queue.now = max(now, last_event)
        for number in numbers:
            if number in self._filter.silenced:
                continue
            summary = self.devices[number].summary()
            summaries.append(summary)
            summary.reading.stall = self._filter.stall_of(number, self.queue.now)
            summary.reading.is_stalled = self._filter.is_stalled(number)
            summary.reading.series = self._sampler.series_of(number, now) if self._sampler else None
        self.queue.now = last_event
        return Summaries(summaries)

    def _finish(self, now: int) -> Summaries:
        summaries = self._summaries(self.devices, now)
        with self._for_programs:
            for device in self.devices.values():
                if isinstance(device, XpuDevice):
                    device.stop()
        self.outboxes.clear()
        return summaries

    def _remove(self, numbers: list[int]) -> Summaries:
        summaries = self._summaries(numbers, self._reached)
        if self._sampler:
            self._sampler.forget(numbers)
        for device in map(self.devices.pop, numbers):
            if isinstance(device, XpuDevice):
                device.kill()
        self._filter.purge(set(numbers))
        # What a program sends as it is stopped has nobody to go to.
        self.outboxes.clear()
        return summaries

    def _advance(self, grant: Grant) -> None:
        for order in grant.orders:
            self._schedule_command(order)
        run_before = self._filter.run_before if self._filter.is_needed else self.queue.run_before
        sampler = self._sampler
        while sampler and sampler.slot_end <= grant.end:
            self.activity.events += run_before(sampler.slot_end)
            sampler.close_slot(min(self.queue.next_due, grant.end))
        self.activity.events += run_before(grant.end)
        self._reached = max(self._reached, grant.end)

    def _schedule_command(self, order: Order) -> None:
        command = order.command
        kind = FAULT if isinstance(command, FaultCommand) else MANAGEMENT
        self._commands_scheduled += 1
        event_order = first_order(kind, order.device) + self._commands_scheduled
        if isinstance(command, Pause):
            self._filter.pause(order.device, order.time + command.duration, event_order)
        elif isinstance(command, Hold):
            xpu = self.devices[order.device]
            assert isinstance(xpu, XpuDevice)
            self._schedule(order.time, event_order, xpu.hold, command)
        else:
            self._schedule(order.time, event_order, self.devices[order.device].obey, command)

    def _status(self) -> Status:
        """Hands over all that has gathered since the last one."""
        status = Status(
            next_due=self.queue.next_due,
            has_work=self._filter.has_work,
            sent={worker: min(arrivals)[0] for worker, arrivals in self.outboxes.items()},
            reports=self._reports,
            activity=self.activity.take(),
            logs=self._logs,
            cuts=self._cuts,
            counters=self._counters_if_due(),
            tapped=self._tapped,
        )
        self._reports = []
        self._logs = []
        self._cuts = {}
        self._tapped = []
        return status

    def _counters_if_due(self) -> Counters | None:
        if monotonic() < self._counters_due:
            return None
        self._counters_due = monotonic() + _SECONDS_BETWEEN_COUNTS
        return total(device.counters for device in self.devices.values())
