"""Sees one job through: moves the clock, fires faults, and decides how every rank ends.

Decisions are made only between ticks of `MANAGEMENT_LATENCY`, when every worker stands at the same
time. What has happened by then does not depend on the placement, so neither does any decision.
"""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core import values
from fabriclab.core.errors import (
    Aborted,
    CollectiveMismatch,
    Deadlock,
    FabricError,
    PeerUnreachable,
    TimeLimit,
    name_ranks,
)
from fabriclab.core.failure import Failure
from fabriclab.core.management import (
    MANAGEMENT_LATENCY,
    DeviceSummary,
    FailWaits,
    GaveUp,
    RankEnded,
    RankState,
)
from fabriclab.core.units import DAY, NEVER, format_time
from fabriclab.orchestrator.faults.schedule import FaultSchedule
from fabriclab.orchestrator.run.clock import Clock
from fabriclab.orchestrator.run.pool import WorkerFailed
from fabriclab.orchestrator.run.verdicts import Judge, Verdicts, describe_waits
from fabriclab.orchestrator.run.watchdog import Watchdog
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.runtime.protocol import Finish, Inspect, Order, RankStates, Summaries

_TICK = MANAGEMENT_LATENCY
_DEFAULT_TIME_LIMIT = DAY
# How long after a collective starts, or a peer is given up on, the waits are looked at.
_AUDIT_DELAY = 100 * _TICK


class Conductor:
    def __init__(
        self, clock: Clock, topology: Topology, ranks: int, give_up: int, time_limit: int | None
    ) -> None:
        self.now = 0
        self.steps = 0
        self.ended: dict[int, RankEnded] = {}
        self.faults = FaultSchedule(topology)
        # None if a worker was lost, and its counts with it.
        self.summaries: list[DeviceSummary] | None = None
        self._clock = clock
        self._ranks = ranks
        self._give_up = give_up
        self._judge = Judge(topology.wiring, ranks)
        self._watchdog = Watchdog() if time_limit is None else None
        self._time_limit = _DEFAULT_TIME_LIMIT if time_limit is None else time_limit
        self._abort_at = self._audit_at = NEVER
        self._may_be_judged = True

    def run(self, on_tick: Callable[[], None]) -> None:
        try:
            self._clock.start()
            cause = self._run_ticks(on_tick)
            self._end_the_rest(cause)
            answers = self._clock.ask_all(Finish(), Summaries)
            self.summaries = [device for answer in answers for device in answer.devices]
        except WorkerFailed as lost:
            self._lose_worker(lost)

    def _run_ticks(self, on_tick: Callable[[], None]) -> FabricError:
        """Returns the error for any rank that has not ended by then."""
        clock = self._clock
        while clock.has_work or self._deal_errors():
            due, stop = min(clock.next_due, self.faults.next_due), min(self._abort_at, self._time_limit + 1)
            if self._audit_at <= min(due, stop - 1):
                self._audit()
                continue
            if due >= stop:
                self.now = min(self._abort_at, self._time_limit)
                return TimeLimit(f"the job passed its time limit of {format_time(self._time_limit)}")
            end = min(due - due % _TICK + _TICK, stop)
            for order in list(self.faults.orders_before(end, quiet_until=min(clock.next_due, stop))):
                clock.order(order)
            clock.advance_to(end)
            self.now = end
            self._hear_reports()
            lately = clock.activity.take()
            self.steps += lately.steps
            if lately.calls:
                self._audit_at = min(self._audit_at, end + _AUDIT_DELAY)
            if self._watchdog and (complaint := self._watchdog.complaint(lately)):
                return TimeLimit(complaint)
            on_tick()
        return Deadlock("nothing is left that could end the wait")

    def _hear_reports(self) -> None:
        if not self._clock.reports:
            return
        reports, self._clock.reports = self._clock.reports, []
        for report in reports:
            if isinstance(report, RankEnded):
                self._hear_end(report)
            elif isinstance(report, GaveUp):
                self._judge.note_give_up(report.address, report.peer)
            else:
                self.faults.fired[report.fault] = min(report.time, self.faults.fired.get(report.fault, NEVER))
        if any(isinstance(report, GaveUp) for report in reports):
            self._judge.note_dead_links(self.faults.dead_channels())
            self._audit_at = min(self._audit_at, self.now + _AUDIT_DELAY)
        if len(self.ended) == self._ranks:
            self.faults.start_no_more()

    def _hear_end(self, report: RankEnded) -> None:
        self.ended[report.rank] = report
        if report.failure is None:
            return
        # These two are seldom one rank's alone: give the others time to meet the error themselves.
        shared = report.failure.is_a(PeerUnreachable, CollectiveMismatch)
        self._abort_at = min(self._abort_at, report.time + _TICK + (2 * self._give_up if shared else 0))
        self._may_be_judged &= shared

    def _states(self) -> list[RankState]:
        answers = self._clock.ask_all(Inspect(), RankStates)
        states = sorted(
            (state for answer in answers for state in answer.states), key=lambda state: state.rank
        )
        self._judge.note_calls(states)
        return states

    def _audit(self) -> None:
        """Without this a timer, such as that of `wait_for`, would keep a doomed call from hearing why."""
        self.now, self._audit_at = self._audit_at, NEVER
        if self._may_be_judged and len(self.ended) < self._ranks:
            self._deal(self._judge.certain_verdicts(self._states(), self.faults.dead_channels()))

    def _deal_errors(self) -> bool:
        """Raises errors in the waits that have a cause, and says whether there were any."""
        if len(self.ended) == self._ranks or not self._may_be_judged:
            return False
        self._judge.note_dead_links(self.faults.dead_channels())
        return self._deal(self._judge.verdicts(self._states()))

    def _deal(self, verdicts: Verdicts) -> bool:
        for rank, failures in verdicts.items():
            self._clock.order(Order(self.now + _TICK, rank, FailWaits(failures)))
        return bool(verdicts)

    def _end_the_rest(self, cause: FabricError) -> None:
        if len(self.ended) == self._ranks:
            return
        states = self._states()
        mismatched = self._judge.mismatches(states)
        failed = [state.rank for state in states if state.unnoticed and state.rank not in self.ended]
        failed += [rank for rank, end in self.ended.items() if end.failure]
        ended = set(self.ended)
        for state in states:
            if state.rank in ended:
                continue
            if state.unnoticed:
                failure = state.unnoticed
            elif state.rank in mismatched:
                failure = next(iter(mismatched[state.rank].values()))
            elif failed:
                failure = _stopped_by(failed)
            else:
                failure = Failure.of(type(cause)(f"{cause}: {describe_waits(state, ended)}"))
            self._fail(state.rank, failure)

    def _lose_worker(self, lost: WorkerFailed) -> None:
        self._hear_reports()
        unfinished = [rank for rank in range(self._ranks) if rank not in self.ended]
        for rank in unfinished or range(self._ranks):
            self._fail(rank, lost.failure if lost.rank is None else _stopped_by([lost.rank]))
        if lost.rank is not None:
            self._fail(lost.rank, lost.failure)

    def _fail(self, rank: int, failure: Failure) -> None:
        self.ended[rank] = RankEnded(self.now, rank, values.pack(None), failure)


def _stopped_by(ranks: list[int]) -> Failure:
    return Failure.of(Aborted(f"stopped because {name_ranks(ranks)} failed"))
