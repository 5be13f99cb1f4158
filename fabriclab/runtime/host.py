"""Runs some devices on one event queue. Whether others run elsewhere makes no difference to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabriclab.core.counters import Activity
from fabriclab.core.device import Device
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
from fabriclab.core.management import FailWaits, Report
from fabriclab.core.settings import NicPlan, XpuPlan
from fabriclab.nodes.nic.nic import Nic
from fabriclab.nodes.xpu.device import XpuDevice
from fabriclab.runtime.logs import Log
from fabriclab.runtime.protocol import (
    Answer,
    Arrival,
    Grant,
    Inspect,
    Plan,
    RankStates,
    Request,
    Setup,
    Status,
    Summaries,
)
from fabriclab.switchd.switch import Switch


class _RemoteChannel:
    __slots__ = ("_order", "_outboxes", "_worker")

    def __init__(self, outboxes: dict[int, list[Arrival]], worker: int, number: int) -> None:
        self._outboxes = outboxes
        self._worker = worker
        self._order = first_order(ARRIVAL, number)

    def post(self, time: int, item: Any) -> None:
        self._order += 1
        self._outboxes.setdefault(self._worker, []).append((time, self._order, item))


class Host:
    def __init__(self, setup: Setup, running: Callable[[int | None], None] = lambda _: None) -> None:
        self.queue = EventQueue()
        self.activity = Activity()
        # What the last window sent to other workers; the caller empties it.
        self.outboxes: dict[int, list[Arrival]] = {}
        self._running = running
        self._setup = setup
        self._log = Log(setup.verbosity)
        self._reports: list[Report] = []
        self._receivers: dict[int, Handler] = {}
        self._direct: dict[int, DirectChannel] = {}
        self._orders = 0
        self._reached = 0
        self.devices = {plan.number: self._build(plan) for plan in setup.devices}
        for number, channel in self._direct.items():
            channel.receive = self._receivers[number]

    def _build(self, plan: Plan) -> Device:
        if isinstance(plan, XpuPlan):
            return XpuDevice(self, plan, self._setup.fabric, self._setup.job)
        if isinstance(plan, NicPlan):
            return Nic(self, plan, self._setup.fabric)
        return Switch(self, plan, self._setup.fabric)

    def connect(self, channel: int, receive: Handler) -> Channel:
        self._receivers[channel ^ 1] = receive
        if channel in self._setup.remote:
            return _RemoteChannel(self.outboxes, self._setup.remote[channel], channel)
        self._direct[channel] = DirectChannel(self.queue, channel)
        return self._direct[channel]

    def report(self, report: Report) -> None:
        self._reports.append(report)

    def log(self, device: str, level: str, event: str, **fields: object) -> None:
        self._log.write(level, event, device, self.queue.now, fields)

    def running(self, rank: int | None) -> None:
        self._running(rank)

    def accept(self, arrivals: list[Arrival]) -> None:
        for time, order, item in arrivals:
            self._schedule(time, order, self._receivers[sender_of(order)], item)

    def _schedule(self, time: int, order: int, handler: Handler, item: object) -> None:
        if time < self._reached:
            raise RuntimeError(f"{type(item).__name__} arrived for {time} ps, but {self._reached} has passed")
        self.queue.push(time, order, handler, item)

    def answer(self, request: Request) -> Answer:
        if isinstance(request, Grant):
            self._advance(request)
        if isinstance(request, Grant | Setup):
            return self._status()
        if isinstance(request, Inspect):
            xpus = [device for device in self.devices.values() if isinstance(device, XpuDevice)]
            return RankStates([state for xpu in xpus if (state := xpu.rank_state())])
        return Summaries([device.finish() for device in self.devices.values()])

    def _advance(self, grant: Grant) -> None:
        for order in grant.orders:
            self._orders += 1
            kind = MANAGEMENT if isinstance(order.command, FailWaits) else FAULT
            place = first_order(kind, order.device) + self._orders
            self._schedule(order.time, place, self.devices[order.device].obey, order.command)
        events = self.queue.run_before(grant.end)
        self.activity.events += events
        self._reached = max(self._reached, grant.end)

    def _status(self) -> Status:
        reports, self._reports = self._reports, []
        sent = {worker: min(arrivals)[0] for worker, arrivals in self.outboxes.items()}
        return Status(self.queue.next_due, self.queue.has_work, sent, reports, self.activity.take())
