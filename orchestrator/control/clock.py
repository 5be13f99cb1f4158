"""The virtual clock: conservative synchronisation of the workers, by lookahead.

Each worker runs its devices' events in the order of virtual time, and nothing is ever rolled back. So a
worker may run an event only once it is certain that nothing earlier can still arrive from another worker. The
clock provides that certainty. It sends a worker a `Grant` to run everything before some time, and the worker
answers with a `Status` that says when its next event is due.

*Lookahead* is what lets a grant reach beyond the present. Everything between two devices takes a time above
zero, and `Blueprint.channel_lookaheads` computes the least for each channel, under any fault. A worker whose
next event is at t cannot affect a neighbour before t plus the lookahead between the two. That neighbour may
in turn affect a third, or the first again, so the earliest that anything can reach a worker is a shortest
path from every worker's next event. `Clock._lookahead_horizons` computes this *horizon*, which is also called
the lower bound on time stamps (LBTS). It lies several times further ahead than the least latency in the
fabric does, and idle time is skipped in one step.

Frames do not pass through the clock. They go from worker to worker in batches, and the sender's `Status` says
to whom it has sent one, and when the first item in it arrives. The clock counts that arrival as the
receiver's next event, so a batch in transit holds the horizons back. The receiver's next grant then tells it
how many batches to wait for from each sender before it runs anything.

Grants decide only when events are run in wall time. Their order follows from virtual time and the rules for
ties in `core.events`, so the results are the same however devices are spread over workers.
"""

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
    """A worker whose process died without being told to."""

    worker: int
    # It is known to have run everything before this time.
    reached: int
    how: str


class Clock:
    def __init__(self, pool: Pool, layout: Layout) -> None:
        # These gather what the workers send, until whoever deals with each takes it away.
        self.reports: list[Report] = []
        self.activity = Activity()
        self.logs: list[LogLine] = []
        self.lost: list[LostWorker] = []
        # For each dead worker and each channel from it, the last item that got through. See `crashes`.
        self.cuts: dict[int, dict[int, int]] = {}
        # The latest counters of each worker.
        self.counters: dict[int, Counters] = {}
        # Called with the frames on tapped channels. Those of one tick come in no particular order.
        self.on_tapped: Callable[[list[Tapped]], None] = lambda _: None
        self.has_moving_flows = False
        workers = len(layout.setups)
        self._pool = pool
        self._layout = layout
        self._has_a_core_each = 1 < workers <= usable_cores()
        self._dead: set[int] = set()
        # By worker, the time before which it has run everything, and the time of its next event.
        self._reached = [0] * workers
        self._due = [0] * workers
        # The workers that have something due which keeps a run going.
        self._busy: set[int] = set()
        # What goes into each worker's next grant: the count of new batches from each sender, and commands.
        self._batches_to_announce: dict[int, dict[int, int]] = {}
        self._orders: dict[int, list[Order]] = {}

    def start(self) -> None:
        answers = self._exchange(dict(enumerate(self._layout.setups)))
        # On a standing cluster, some workers may have been dead since before the job.
        for worker in set(self._living()) - set(answers):
            self._mark_dead(worker)

    @property
    def next_due(self) -> int:
        return min(self._due)

    @property
    def has_work(self) -> bool:
        return bool(self._busy)

    # Granting time.

    def advance_to(self, end: int) -> None:
        """Runs everything that is due before `end`."""
        while waiting := {worker: due for worker, due in enumerate(self._due) if due < end}:
            horizons = self._lookahead_horizons(waiting, end)
            choose = _to_a_common_horizon if self._has_a_core_each else _long_steps_only
            granted = choose(waiting, horizons, end)
            self._exchange({worker: self._grant(worker, until) for worker, until in granted.items()})

    def _lookahead_horizons(self, waiting: dict[int, int], end: int) -> dict[int, int]:
        """For each waiting worker, the earliest that anything could reach it, or `end` if that is sooner.

        This is Dijkstra's search from all the workers' next events at once, with lookaheads as distances.
        """
        horizons: dict[int, int] = {}
        # The earliest that each worker could run an event, whether its own or one that another sets off.
        earliest = dict(waiting)
        frontier = sorted((due, worker) for worker, due in waiting.items())
        while frontier:
            time, worker = heapq.heappop(frontier)
            if time > earliest[worker]:
                continue
            for neighbour, lookahead in self._layout.lookaheads[worker].items():
                arrival = time + lookahead
                if arrival < horizons.get(neighbour, end):
                    horizons[neighbour] = arrival
                    if arrival < earliest.get(neighbour, end):
                        earliest[neighbour] = arrival
                        heapq.heappush(frontier, (arrival, neighbour))
        return {worker: horizons.get(worker, end) for worker in waiting}

    def settle(self, now: int) -> None:
        """Has every worker take in what is on its way to it, and say what is due. No time passes."""
        self._exchange({worker: self._grant(worker, now) for worker in self._living()})

    def _grant(self, worker: int, until: int) -> Grant:
        return Grant(until, self._batches_to_announce.pop(worker, {}), self._orders.pop(worker, []))

    # Commands and questions.

    def order(self, order: Order) -> None:
        """Queues a command for a device. It travels with the next grant to that device's worker."""
        worker = self._layout.worker_of[order.device]
        if worker not in self._dead:
            self._orders.setdefault(worker, []).append(order)
            self._expect_event(worker, order.time)

    def ask_all(self, request: Request, kind: type[A]) -> list[A]:
        """Asks every living worker a question, which takes no virtual time."""
        answers = self._exchange(dict.fromkeys(self._living(), request))
        return [answer for answer in answers.values() if isinstance(answer, kind)]

    def tell(self, worker: int, request: Request) -> None:
        if worker not in self._dead:
            self._exchange({worker: request})

    def silence(self, silence: Silence) -> None:
        """For the replay of a crash: makes devices stop as they did when their worker died."""
        self._pool.exchange(dict.fromkeys(self._living(), silence))

    def read(self, now: int) -> list[DeviceSummary]:
        """Reads the devices for an onlooker, between rounds.

        A crash that this comes upon is left for the next round to find, since a replay has no onlooker.
        """
        answers = self._pool.exchange(dict.fromkeys(self._living(), Read(now))).values()
        return [each for answer in answers if isinstance(answer, Summaries) for each in answer.devices]

    # The lives of workers.

    def kill(self, worker: int) -> None:
        if worker not in self._dead and self._pool.kill([worker]):
            self._mark_dead(worker)

    def revive(self, worker: int) -> None:
        """Starts a dead worker again, as a process with no devices.

        A worker whose crash is still in `lost` stays dead. `CrashLog` has yet to record that crash and to
        kill its devices, and needs its `cuts` for that.
        """
        is_crash_pending = any(lost.worker == worker for lost in self.lost)
        if worker in self._dead and not is_crash_pending:
            self._dead.remove(worker)
            self.cuts.pop(worker, None)
            self._pool.start([worker])
            self.tell(worker, replace(self._layout.setups[worker], devices=[]))

    def _living(self) -> list[int]:
        return [worker for worker in range(len(self._due)) if worker not in self._dead]

    def _mark_dead(self, worker: int) -> None:
        self._dead.add(worker)
        self._busy.discard(worker)
        self._due[worker] = NEVER
        self._orders.pop(worker, None)
        self._batches_to_announce.pop(worker, None)

    # Taking in answers.

    def _exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        answers = self._pool.exchange(requests)
        for worker, how in self._pool.take_deaths().items():
            self.lost.append(LostWorker(worker, self._reached[worker], how))
            self._mark_dead(worker)
        for worker in answers:
            request = requests[worker]
            if isinstance(request, Grant):
                self._reached[worker] = max(self._reached[worker], request.end)
        statuses = {worker: answer for worker, answer in answers.items() if isinstance(answer, Status)}
        for worker, status in statuses.items():
            self._take_status(worker, status)
        # Batches come last, or a receiver's own status, which does not know of them, would overwrite them.
        for worker, status in statuses.items():
            self._count_batches(worker, status)
        return answers

    def _take_status(self, worker: int, status: Status) -> None:
        self._due[worker] = status.next_due
        self.has_moving_flows = status.has_moving_flows
        if status.has_work:
            self._busy.add(worker)
        else:
            self._busy.discard(worker)
        self.reports += status.reports
        self.activity.add(status.activity)
        self.logs += status.logs
        if status.tapped:
            self.on_tapped(status.tapped)
        if status.counters:
            self.counters[worker] = status.counters
        for dead_worker, cuts in status.cuts.items():
            self.cuts.setdefault(dead_worker, {}).update(cuts)

    def _count_batches(self, sender: int, status: Status) -> None:
        for receiver, first_arrival in status.sent.items():
            if receiver not in self._dead:
                counts = self._batches_to_announce.setdefault(receiver, {})
                counts[sender] = counts.get(sender, 0) + 1
                self._expect_event(receiver, first_arrival)

    def _expect_event(self, worker: int, time: int) -> None:
        self._due[worker] = min(self._due[worker], time)
        self._busy.add(worker)


# These two choose whom to grant time, and until when. `waiting` has the time of each worker's next event.


def _to_a_common_horizon(waiting: dict[int, int], horizons: dict[int, int], end: int) -> dict[int, int]:
    """For workers with a core each. One that ran ahead would have to wait next, and they would take turns."""
    common = min(horizons.values())
    return {worker: common for worker, due in waiting.items() if due < common}


def _long_steps_only(waiting: dict[int, int], horizons: dict[int, int], end: int) -> dict[int, int]:
    """For workers that share cores, where what counts is the number of grants, each as dear as many events.

    A worker that could take only a short step waits, until its neighbours have moved on and it can take a
    long one.
    """
    longest = max(horizons[worker] - due for worker, due in waiting.items())
    return {
        worker: horizon
        for worker, horizon in horizons.items()
        if horizon == end or 2 * (horizon - waiting[worker]) > longest
    }
