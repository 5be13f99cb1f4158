"""Sees one job through: moves the clock, works off the agenda, and decides how every rank ends.

Decisions are made only between ticks of up to `MANAGEMENT_LATENCY`, when every worker stands at the same
time. What has happened by then does not depend on the placement, so neither does any decision.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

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
    FaultFired,
    GaveUp,
    HeldBack,
    RankEnded,
    RankState,
    Report,
    Silent,
    Stepped,
)
from fabriclab.core.units import DAY, NEVER, format_time
from fabriclab.orchestrator.run.agenda import AUDIT
from fabriclab.orchestrator.run.fabric import Fabric
from fabriclab.orchestrator.run.pause_cycles import PauseCycles
from fabriclab.orchestrator.run.pool import WorkerFailed
from fabriclab.orchestrator.run.verdicts import Judge, Verdicts, describe_waits
from fabriclab.orchestrator.run.watchdog import Watchdog
from fabriclab.runtime.protocol import Finish, Inspect, RankStates, Summaries

_TICK = MANAGEMENT_LATENCY
_DEFAULT_TIME_LIMIT = DAY
# How long after a collective starts, or a peer is given up on, the waits are looked at.
_AUDIT_DELAY = 100 * _TICK


class Conductor:
    def __init__(self, fabric: Fabric, time_limit: int | None) -> None:
        self.fabric = fabric
        self.steps = 0
        # None if the workers were lost, and their counts with them.
        self.summaries: list[DeviceSummary] | None = None
        # Whether the run went on until nothing was due.
        self.drained = False
        self.cancelled = False
        self._clock, self._agenda, self._roster = fabric.clock, fabric.agenda, fabric.roster
        self._judge = Judge(fabric.wiring, fabric.roster, fabric.dead_switches)
        self._cycles = PauseCycles(fabric.wiring, fabric.agenda, fabric.give_up)
        self._watchdog = Watchdog() if time_limit is None else None
        self._time_limit = _DEFAULT_TIME_LIMIT if time_limit is None else time_limit
        self._abort_at = NEVER
        self._will_audit = False
        self._may_be_judged = True

    def run(self, on_tick: Callable[[], None]) -> None:
        deaths = self.fabric.deaths
        try:
            deaths.start()
            deaths.round(self.fabric.faults.start)
            cause, buried = None, 0
            # A death gives the others something to do, even if it comes with the end.
            while cause is None or buried != len(deaths.log):
                buried = len(deaths.log)
                cause = deaths.round(self._move_on)
                on_tick()
            self._end_the_rest(cause, [] if self._roster.all_ended else deaths.round(self._states))
            # Whatever is still on its way would otherwise turn up in a standing cluster's next job.
            deaths.round(partial(self._clock.settle, 0))
            answers = deaths.round(partial(self._clock.ask_all, Finish(), Summaries))
            self.summaries = [device for answer in answers for device in answer.devices]
        except WorkerFailed as lost:
            self._lose_worker(lost)

    def _move_on(self) -> FabricError | None:
        """One tick, or one item of the agenda. At the end, the error for any rank that is still running."""
        clock, agenda = self._clock, self._agenda
        self.fabric.faults.is_over = self._roster.all_ended
        if self.cancelled:
            return Aborted("the job was cancelled")
        self.drained = not self.fabric.has_work
        if self.drained:
            return None if self._deal_errors() else Deadlock("nothing is left that could end the wait")
        due, stop = clock.next_due, min(self._abort_at, self._time_limit + 1)
        if min(due, agenda.next_due) >= stop:
            agenda.now = max(agenda.now, min(self._abort_at, self._time_limit))
            return TimeLimit(f"the job passed its time limit of {format_time(self._time_limit)}")
        if agenda.next_due <= due:
            agenda.run_next()
            return None
        end = min(due - due % _TICK + _TICK, stop, agenda.next_due)
        clock.advance_to(end)
        agenda.now = end
        self._hear_reports()
        lately = clock.activity.take()
        self.steps += lately.steps
        if lately.wakeups:
            self.fabric.manager.programs_ran = True
            self.fabric.faults.wake()
        if lately.calls:
            self._plan_audit()
        complaint = self._watchdog and self._watchdog.complaint(lately)
        return TimeLimit(complaint) if complaint else None

    def _hear_reports(self) -> None:
        if not self._clock.reports:
            return
        reports, self._clock.reports = self._clock.reports, []
        for report in sorted(reports, key=lambda each: (each.time, type(each).__name__, each.address)):
            self._hear(report)
        self.fabric.regrouping.review()

    def _hear(self, report: Report) -> None:
        fabric = self.fabric
        if isinstance(report, RankEnded):
            self._hear_end(report)
        elif isinstance(report, Silent):
            fabric.manager.on_silence(report.time)
        elif isinstance(report, GaveUp):
            self._hear_give_up(report)
        elif isinstance(report, HeldBack):
            self._cycles.hear(report)
        elif isinstance(report, FaultFired):
            fabric.faults.note_fired(report.fault, report.time)
        elif isinstance(report, Stepped):
            fabric.faults.on_step(report.steps, report.time)
        else:
            fabric.regrouping.note_ask(report)

    def _hear_give_up(self, report: GaveUp) -> None:
        fabric = self.fabric
        if max(report.address, report.peer) >= fabric.wiring.xpus:
            fabric.manager.on_silence(report.time)
            fabric.manager.on_engine_given_up(report.time)
            return
        self._agenda.note("gave up", f"nic{report.address} on nic{report.peer}", report.time)
        self._judge.note_give_up(report.address, report.peer)
        self._judge.note_dead_links(fabric.links.dead_channels())
        fabric.regrouping.note_give_up(report.address, report.peer)
        self._plan_audit()

    def _hear_end(self, report: RankEnded) -> None:
        if report.failure and report.failure.is_a(PeerUnreachable) and self._cycles.found:
            message = "; ".join([report.failure.message, *self._cycles.found])
            report = replace(report, failure=replace(report.failure, message=message))
        self._roster.ended[report.address] = report
        if report.failure is None:
            return
        # These two are seldom one rank's alone: give the others time to meet the error themselves.
        shared = report.failure.is_a(PeerUnreachable, CollectiveMismatch)
        self._abort_at = min(self._abort_at, report.time + _TICK + (2 * self.fabric.give_up if shared else 0))
        self._may_be_judged &= shared

    def _states(self) -> list[RankState]:
        answers = self._clock.ask_all(Inspect(), RankStates)
        states = sorted(
            (state for answer in answers for state in answer.states), key=lambda each: each.address
        )
        self._judge.note_states(states)
        return states

    def _plan_audit(self) -> None:
        if not self._will_audit:
            self._will_audit = True
            self._agenda.at(self._agenda.now + _AUDIT_DELAY, AUDIT, self._audit)

    def _audit(self) -> None:
        """Without this a timer, such as that of `wait_for`, would keep a doomed call from hearing why."""
        self._will_audit = False
        if self._may_be_judged and not self._roster.all_ended:
            self._deal(self._judge.certain_verdicts(self._states(), self.fabric.links.dead_channels()))

    def _deal_errors(self) -> bool:
        """Raises errors in the waits that have a cause, and says whether there were any."""
        if self._roster.all_ended or not self._may_be_judged:
            return False
        self._judge.note_dead_links(self.fabric.links.dead_channels())
        return self._deal(self._judge.verdicts(self._states()))

    def _deal(self, verdicts: Verdicts) -> bool:
        for xpu, failures in verdicts.items():
            self.fabric.devices.order(xpu, FailWaits(failures), _TICK)
        return bool(verdicts)

    def _end_the_rest(self, cause: FabricError, states: list[RankState]) -> None:
        roster, ended = self._roster, set(self._roster.ended)
        running = {state.address: state for state in states if state.address not in ended}
        mismatched = self._judge.mismatches(states)
        failed = [xpu for xpu, state in running.items() if state.unnoticed]
        failed += [xpu for xpu, end in roster.ended.items() if end.failure and xpu not in roster.excused]
        for xpu in roster.running():
            state = running.get(xpu)
            failure: Failure | None
            if state and state.unnoticed:
                failure = state.unnoticed
            elif xpu in mismatched:
                failure = next(iter(mismatched[xpu].values())).failure
            elif failed and (self._abort_at != NEVER or not roster.killed.issuperset(failed)):
                failure = _stopped_by(roster.ranks(failed))
            elif self.cancelled:
                # That is how an endless job is meant to end.
                failure = None if self.fabric.job.is_endless else Failure.of(cause)
            else:
                doing = f": {describe_waits(state, roster, ended)}" if state else ""
                failure = Failure.of(type(cause)(f"{cause}{doing}"))
            roster.end(xpu, self._agenda.now, failure)

    def _lose_worker(self, lost: WorkerFailed) -> None:
        roster = self._roster
        for report in self._clock.reports:
            if isinstance(report, RankEnded):
                self._hear_end(report)
        for xpu in roster.running() or roster.last_holders():
            is_cause = lost.rank in (None, roster.rank_of[xpu])
            roster.end(xpu, self._agenda.now, lost.failure if is_cause else _stopped_by([lost.rank or 0]))


def _stopped_by(ranks: list[int]) -> Failure:
    return Failure.of(Aborted(f"stopped because {name_ranks(ranks)} failed"))
