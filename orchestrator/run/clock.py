"""The virtual clock: grants each worker as much time as nothing can still reach it within."""

from __future__ import annotations

import heapq
from typing import TypeVar

from fabriclab.core.counters import Activity
from fabriclab.core.management import Report
from fabriclab.orchestrator.run.placement import Layout
from fabriclab.orchestrator.run.pool import Pool
from fabriclab.runtime.protocol import Answer, Grant, Order, Request, Status

A = TypeVar("A")


class Clock:
    def __init__(self, pool: Pool, layout: Layout) -> None:
        # What has come in since the caller last took these.
        self.reports: list[Report] = []
        self.activity = Activity()
        self._pool = pool
        self._layout = layout
        self._due = [0] * len(layout.setups)
        self._busy: set[int] = set()
        # Per receiver: how many batches each sender has sent it, and which counts it has yet to be told.
        self._batches: list[dict[int, int]] = [{} for _ in layout.setups]
        self._untold: dict[int, dict[int, int]] = {}
        self._orders: dict[int, list[Order]] = {}

    def start(self) -> None:
        self._absorb(self._pool.exchange(dict(enumerate(self._layout.setups))))

    @property
    def next_due(self) -> int:
        return min(self._due)

    @property
    def has_work(self) -> bool:
        return bool(self._busy)

    def order(self, order: Order) -> None:
        worker = self._layout.worker_of[order.device]
        self._orders.setdefault(worker, []).append(order)
        self._expect(worker, order.time)

    def ask_all(self, request: Request, kind: type[A]) -> list[A]:
        """A question that takes no virtual time."""
        answers = self._pool.exchange(dict.fromkeys(range(len(self._due)), request))
        return [answer for answer in answers.values() if isinstance(answer, kind)]

    def advance_to(self, end: int) -> None:
        """Runs everything that is due before `end`."""
        while waiting := {worker: due for worker, due in enumerate(self._due) if due < end}:
            horizons = self._horizons(waiting, end)
            # A grant costs far more than an event, so a worker that could only take a short step
            # waits a round, after which its neighbours have moved on and it can take a long one.
            longest = max(horizons.get(worker, end) - due for worker, due in waiting.items())
            grants = {
                worker: Grant(horizon, self._untold.pop(worker, {}), self._orders.pop(worker, []))
                for worker, due in waiting.items()
                if (horizon := horizons.get(worker, end)) == end or 2 * (horizon - due) > longest
            }
            self._absorb(self._pool.exchange(grants))

    def _horizons(self, waiting: dict[int, int], end: int) -> dict[int, int]:
        """The earliest that anything could reach each worker, by any chain of others, if before `end`."""
        horizons: dict[int, int] = {}
        earliest = dict(waiting)
        agenda = sorted((due, worker) for worker, due in waiting.items())
        while agenda:
            time, worker = heapq.heappop(agenda)
            if time > earliest[worker]:
                continue
            for far, latency in self._layout.latencies[worker].items():
                arrival = time + latency
                if arrival < horizons.get(far, end):
                    horizons[far] = arrival
                    if arrival < earliest.get(far, end):
                        earliest[far] = arrival
                        heapq.heappush(agenda, (arrival, far))
        return horizons

    def _absorb(self, answers: dict[int, Answer]) -> None:
        statuses = {worker: answer for worker, answer in answers.items() if isinstance(answer, Status)}
        for worker, status in statuses.items():
            self._due[worker] = status.next_due
            (self._busy.add if status.has_work else self._busy.discard)(worker)
            self.reports += status.reports
            self.activity.add(status.activity)
        # Only now, since a receiver's own answer may not have counted a batch that was under way.
        for worker, status in statuses.items():
            for receiver, first_arrival in status.sent.items():
                count = self._batches[receiver][worker] = self._batches[receiver].get(worker, 0) + 1
                self._untold.setdefault(receiver, {})[worker] = count
                self._expect(receiver, first_arrival)

    def _expect(self, worker: int, time: int) -> None:
        self._due[worker] = min(self._due[worker], time)
        self._busy.add(worker)
