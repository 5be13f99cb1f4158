"""The virtual clock: grants each worker as much time as nothing can still reach it within."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fabriclab.core.units import NEVER
from fabriclab.model.counters import Activity, Counters
from fabriclab.model.management import DeviceSummary, Report
from fabriclab.orchestrator.workers.placement import Layout, usable_cores
from fabriclab.orchestrator.workers.pool import Pool
from fabriclab.runtime.protocol import (
    Answer,
    Grant,
    LogLine,
    Order,
    Read,
    Request,
    Silence,
    Status,
    Summaries,
    Tapped,
)

A = TypeVar("A")


class LostWorker(NamedTuple):
    worker: int
    # It is known to have run everything before this time.
    reached: int
    how: str


class Clock:
    def __init__(self, pool: Pool, layout: Layout) -> None:
        # What has come in since the caller last took these.
        self.reports: list[Report] = []
        self.activity = Activity()
        self.lost: list[LostWorker] = []
        self.cuts: dict[int, dict[int, int]] = {}
        self.logs: list[LogLine] = []
        # By worker, as it last said.
        self.counters: dict[int, Counters] = {}
        # Hears the frames on tapped channels. Within a round they come in no order.
        self.on_tapped: Callable[[list[Tapped]], None] = lambda _: None
        self._pool = pool
        self._dead: set[int] = set()
        self._reached = [0] * len(layout.setups)
        self._layout = layout
        self._due = [0] * len(layout.setups)
        self._side_by_side = 1 < len(layout.setups) <= usable_cores()
        self._busy: set[int] = set()
        # Per receiver and sender: the batches that it has yet to be told of.
        self._untold: dict[int, dict[int, int]] = {}
        self._orders: dict[int, list[Order]] = {}

    def start(self) -> None:
        answers = self._exchange(dict(enumerate(self._layout.setups)))
        # On a standing cluster, some may have been dead all along.
        for worker in set(self._living()) - set(answers):
            self._forget(worker)

    @property
    def next_due(self) -> int:
        return min(self._due)

    @property
    def has_work(self) -> bool:
        return bool(self._busy)

    def order(self, order: Order) -> None:
        worker = self._layout.worker_of[order.device]
        if worker not in self._dead:
            self._orders.setdefault(worker, []).append(order)
            self._expect(worker, order.time)

    def ask_all(self, request: Request, kind: type[A]) -> list[A]:
        """A question that takes no virtual time."""
        answers = self._exchange(dict.fromkeys(self._living(), request))
        return [answer for answer in answers.values() if isinstance(answer, kind)]

    def tell(self, worker: int, request: Request) -> None:
        if worker not in self._dead:
            self._exchange({worker: request})

    def silence(self, silence: Silence) -> None:
        self._pool.exchange(dict.fromkeys(self._living(), silence))

    def read(self, now: int) -> list[DeviceSummary]:
        """Outside any round: a death that it meets is left for the next one, so a replay is the same."""
        answers = self._pool.exchange(dict.fromkeys(self._living(), Read(now))).values()
        return [each for answer in answers if isinstance(answer, Summaries) for each in answer.devices]

    def settle(self, now: int) -> None:
        """Has every worker take in what is on its way to it, and say what is due. No time passes."""
        self._exchange({worker: self._grant(worker, now) for worker in self._living()})

    def kill(self, worker: int) -> None:
        if worker not in self._dead and self._pool.kill([worker]):
            self._forget(worker)

    def revive(self, worker: int) -> None:
        """If it is dead, it comes back as a process with no devices. Not while its death is still news."""
        if worker in self._dead and all(worker != each.worker for each in self.lost):
            self._dead.remove(worker)
            self.cuts.pop(worker, None)
            self._pool.start([worker])
            self.tell(worker, replace(self._layout.setups[worker], devices=[]))

    def advance_to(self, end: int) -> None:
        """Runs everything that is due before `end`."""
        while waiting := {worker: due for worker, due in enumerate(self._due) if due < end}:
            horizons = self._horizons(waiting, end)
            if self._side_by_side:
                # One that ran ahead would have to wait for the others next time, and they would take turns.
                common = min(horizons.get(worker, end) for worker in waiting)
                self._exchange(
                    {each: self._grant(each, common) for each in waiting if waiting[each] < common}
                )
                continue
            # A grant costs far more than an event, so a worker that could only take a short step
            # waits a round, after which its neighbours have moved on and it can take a long one.
            longest = max(horizons.get(worker, end) - due for worker, due in waiting.items())
            grants = {
                worker: self._grant(worker, horizon)
                for worker, due in waiting.items()
                if (horizon := horizons.get(worker, end)) == end or 2 * (horizon - due) > longest
            }
            self._exchange(grants)

    def _grant(self, worker: int, end: int) -> Grant:
        return Grant(end, self._untold.pop(worker, {}), self._orders.pop(worker, []))

    def _living(self) -> list[int]:
        return [worker for worker in range(len(self._due)) if worker not in self._dead]

    def _exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        answers = self._pool.exchange(requests)
        for worker, how in self._pool.take_deaths().items():
            self.lost.append(LostWorker(worker, self._reached[worker], how))
            self._forget(worker)
        for worker in answers:
            if isinstance(request := requests[worker], Grant):
                self._reached[worker] = max(self._reached[worker], request.end)
        self._absorb(answers)
        return answers

    def _forget(self, worker: int) -> None:
        self._dead.add(worker)
        self._busy.discard(worker)
        self._due[worker] = NEVER
        self._orders.pop(worker, None)
        self._untold.pop(worker, None)

    def _horizons(self, waiting: dict[int, int], end: int) -> dict[int, int]:
        """The earliest that anything could reach each worker, by any chain of others, if before `end`."""
        horizons: dict[int, int] = {}
        earliest = dict(waiting)
        control_queue = sorted((due, worker) for worker, due in waiting.items())
        while control_queue:
            time, worker = heapq.heappop(control_queue)
            if time > earliest[worker]:
                continue
            for far, latency in self._layout.latencies[worker].items():
                arrival = time + latency
                if arrival < horizons.get(far, end):
                    horizons[far] = arrival
                    if arrival < earliest.get(far, end):
                        earliest[far] = arrival
                        heapq.heappush(control_queue, (arrival, far))
        return horizons

    def _absorb(self, answers: dict[int, Answer]) -> None:
        statuses = {worker: answer for worker, answer in answers.items() if isinstance(answer, Status)}
        for worker, status in statuses.items():
            self._due[worker] = status.next_due
            (self._busy.add if status.has_work else self._busy.discard)(worker)
            self.reports += status.reports
            self.activity.add(status.activity)
            self.logs += status.logs
            if status.tapped:
                self.on_tapped(status.tapped)
            if status.counters:
                self.counters[worker] = status.counters
            for dead, cuts in status.cuts.items():
                self.cuts.setdefault(dead, {}).update(cuts)
        # Only now, since a receiver's own answer may not have counted a batch that was under way.
        for worker, status in statuses.items():
            for receiver, first_arrival in status.sent.items():
                if receiver not in self._dead:
                    untold = self._untold.setdefault(receiver, {})
                    untold[worker] = untold.get(worker, 0) + 1
                    self._expect(receiver, first_arrival)

    def _expect(self, worker: int, time: int) -> None:
        self._due[worker] = min(self._due[worker], time)
        self._busy.add(worker)
