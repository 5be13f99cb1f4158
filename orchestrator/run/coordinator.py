"""Sees a run's jobs through: moves the clock, works off the control queue, and decides how every rank ends.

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
from fabriclab.core.units import DAY, NEVER, format_time
from fabriclab.model.management import (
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
from fabriclab.model.tenancy import Hold
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.run.background import Background
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.run.hang_analysis import HangAnalyzer, Verdicts, describe_waits
from fabriclab.orchestrator.run.livelock import LivelockDetector
from fabriclab.orchestrator.run.pfc_deadlock import PfcDeadlockDetector
from fabriclab.orchestrator.run.standstill import Standstill
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.runtime.protocol import Finish, Inspect, RankStates, Summaries

_TICK = MANAGEMENT_LATENCY
_DEFAULT_TIME_LIMIT = DAY
# How long after a collective starts, or a peer is given up on, the waits are looked at.
_AUDIT_DELAY = 100 * _TICK


class Coordinator:
    def __init__(self, fabric: ControlPlane, time_limit: int | None) -> None:
        self.control_plane = fabric
        self.steps = 0
        # None if the workers were lost, and their counts with them.
        self.summaries: list[DeviceSummary] | None = None
        # Whether the run went on until nothing was due.
        self.drained = False
        self.cancelled = False
        self._clock = fabric.clock
        self._control_queue = fabric.control_queue
        self._rank_table = fabric.rank_table
        self._judge = HangAnalyzer(fabric.wiring, fabric.rank_table, fabric.broken_parts)
        self._cycles = PfcDeadlockDetector(fabric.wiring, fabric.control_queue, fabric.give_up)
        self._watchdog = LivelockDetector() if time_limit is None else None
        self.standstill = Standstill()
        self._time_limit = _DEFAULT_TIME_LIMIT if time_limit is None else time_limit
        self._background = Background(fabric)
        # By job: when it is to be stopped, since one of its ranks has failed.
        self._abort_at: dict[int, int] = {}
        # The jobs that were stopped while others went on, and those whose failure needs no more explaining.
        self._stopped: set[int] = set()
        self._unjudged: set[int] = set()
        self._will_audit = False

    def run(self, on_tick: Callable[[], None]) -> None:
        deaths = self.control_plane.crash_log
        try:
            deaths.start()
            deaths.round(self.control_plane.faults.start)
            cause = None
            buried = 0
            # A death gives the others something to do, even if it comes with the end.
            while cause is None or buried != len(deaths.log):
                buried = len(deaths.log)
                cause = deaths.round(self._move_on)
                on_tick()
            states = [] if self._rank_table.all_ended else deaths.round(self._states)
            jobs = self._rank_table.job_set.jobs
            for job in sorted(range(len(jobs)), key=lambda number: jobs[number].background):
                self._end_the_rest(job, cause, states)
            # A program that was held part way through a collective leaves things behind, which are no leak.
            self.drained &= not (self._stopped or self._background.held)
            # Whatever is still on its way would otherwise turn up in a standing cluster's next job.
            deaths.round(partial(self._clock.settle, 0))
            answers = deaths.round(partial(self._clock.ask_all, Finish(self._control_queue.now), Summaries))
            self.summaries = [device for answer in answers for device in answer.devices]
        except WorkerFailed as lost:
            self._lose_worker(lost)

    def _move_on(self) -> FabricError | None:
        """One tick, or one item of the control queue. At the end, the error for ranks that still run."""
        clock = self._clock
        control_queue = self._control_queue
        self.control_plane.faults.is_over = self._rank_table.all_ended
        if self.cancelled:
            return Aborted("the job was cancelled")
        if self._background.is_all_that_runs:
            self.drained = False
            return Aborted("the foreground jobs have ended")
        self.drained = not self.control_plane.has_work
        if self.drained:
            return None if self._deal_errors() else Deadlock("nothing is left that could end the wait")
        abort_at = min(
            (time for job, time in self._abort_at.items() if job not in self._stopped), default=NEVER
        )
        due = clock.next_due
        stop = min(abort_at, self._time_limit + 1)
        if min(due, control_queue.next_due) >= stop:
            control_queue.now = max(control_queue.now, min(abort_at, self._time_limit))
            if abort_at <= self._time_limit and self._stop_failed_jobs():
                return None
            return TimeLimit(f"the job passed its time limit of {format_time(self._time_limit)}")
        if control_queue.next_due <= due:
            control_queue.run_next()
            return None
        end = min(due - due % _TICK + _TICK, stop, control_queue.next_due)
        clock.advance_to(end)
        control_queue.now = end
        self._hear_reports()
        lately = clock.activity.take()
        self.steps += lately.steps
        if lately.wakeups:
            self._background.on_foreground_ran()
        if lately.all_wakeups:
            self.control_plane.manager.programs_ran = True
            self.control_plane.faults.wake()
        if lately.calls:
            self._plan_audit()
        give_up = max(self.control_plane.give_up, self.control_plane.manager.least_give_up)
        self.standstill.note(end, lately, give_up)
        if self._watchdog is None:
            return None
        complaint = self._watchdog.complaint(lately) or self.standstill.complaint(give_up)
        return TimeLimit(complaint) if complaint else None

    def _stop_failed_jobs(self) -> bool:
        """False if no other is left, so that the run itself can end."""
        rank_table = self._rank_table
        failed = {
            job for job, time in self._abort_at.items() if time <= self._control_queue.now
        } - self._stopped
        if all(
            rank_table.job_of[xpu] in failed or xpu in rank_table.background for xpu in rank_table.running()
        ):
            return False
        states = self._states()
        for job in sorted(failed):
            for xpu in rank_table.in_job(job, rank_table.running()):
                self.control_plane.devices.order(xpu, Hold(True))
            self._end_the_rest(job, Aborted("the job has failed"), states)
        self._stopped |= failed
        return True

    def _hear_reports(self) -> None:
        if not self._clock.reports:
            return
        reports = self._clock.reports
        self._clock.reports = []
        for report in sorted(reports, key=lambda each: (each.time, type(each).__name__, each.address)):
            self._hear(report)
        self.control_plane.shrink_arbiter.review()

    def _hear(self, report: Report) -> None:
        fabric = self.control_plane
        if isinstance(report, RankEnded):
            self._hear_end(report)
        elif isinstance(report, Silent):
            fabric.manager.on_silence(report.time)
        elif isinstance(report, GaveUp):
            self._hear_give_up(report)
        elif isinstance(report, HeldBack):
            self._cycles.hear(report)
            if report.gave_queue_up and fabric.links.on_watchdog_trip(report.channel):
                fabric.manager.on_silence(report.time)
        elif isinstance(report, FaultFired):
            fabric.faults.note_fired(report.fault, report.time)
        elif isinstance(report, Stepped):
            fabric.faults.on_step(report.steps, report.time)
        else:
            fabric.shrink_arbiter.note_ask(report)

    def _hear_give_up(self, report: GaveUp) -> None:
        fabric = self.control_plane
        if max(report.address, report.peer) >= fabric.wiring.xpus:
            fabric.manager.on_silence(report.time)
            fabric.manager.on_engine_given_up(report.time)
            return
        self._control_queue.note(EventKind.GAVE_UP, f"nic{report.address} on nic{report.peer}", report.time)
        self._judge.note_give_up(report.address, report.peer)
        self._judge.note_dead_links(fabric.links.dead_channels())
        fabric.shrink_arbiter.note_give_up(report.address, report.peer)
        self._plan_audit()

    def _hear_end(self, report: RankEnded) -> None:
        job = self._rank_table.job_of[report.address]
        if job in self._stopped:
            return  # A paused xPU hears late that it is to stop.
        if report.failure and report.failure.is_a(PeerUnreachable) and self._cycles.found:
            message = "; ".join([report.failure.message, *self._cycles.found])
            report = replace(report, failure=replace(report.failure, message=message))
        self._rank_table.ended[report.address] = report
        if report.failure is None:
            return
        # These two are seldom one rank's alone: give the others time to meet the error themselves.
        shared = report.failure.is_a(PeerUnreachable, CollectiveMismatch)
        time = report.time + _TICK + (2 * self.control_plane.give_up if shared else 0)
        self._abort_at[job] = min(self._abort_at.get(job, NEVER), time)
        if not shared:
            self._unjudged.add(job)

    @property
    def _may_be_judged(self) -> bool:
        return len(self._unjudged) < len(self._rank_table.job_set.jobs)

    def _states_to_judge(self) -> list[RankState]:
        """A program that is held could not hear its verdict."""
        deaf = self._unjudged | self._stopped
        job_of = self._rank_table.job_of
        return [
            state
            for state in self._states()
            if job_of[state.address] not in deaf and state.address not in self._background.held
        ]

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
            self._control_queue.at(self._control_queue.now + _AUDIT_DELAY, Phase.AUDIT, self._audit)

    def _audit(self) -> None:
        """Without this a timer, such as that of `wait_for`, would keep a doomed call from hearing why."""
        self._will_audit = False
        if self._may_be_judged and not self._rank_table.all_ended:
            self._deal(
                self._judge.certain_verdicts(
                    self._states_to_judge(), self.control_plane.links.dead_channels()
                )
            )

    def _deal_errors(self) -> bool:
        """Raises errors in the waits that have a cause, and says whether there were any."""
        if self._rank_table.all_ended or not self._may_be_judged:
            return False
        self._judge.note_dead_links(self.control_plane.links.dead_channels())
        return self._deal(self._judge.verdicts(self._states_to_judge()))

    def _deal(self, verdicts: Verdicts) -> bool:
        for xpu, failures in verdicts.items():
            self.control_plane.devices.order(xpu, FailWaits(failures), _TICK)
        return bool(verdicts)

    def _end_the_rest(self, job: int, cause: FabricError, states: list[RankState]) -> None:
        rank_table = self._rank_table
        ended = set(self._rank_table.ended)
        running = {state.address: state for state in states if state.address not in ended}
        mismatched = self._judge.mismatches(states)
        failed = [xpu for xpu, state in running.items() if state.unnoticed]
        failed += [
            xpu for xpu, end in rank_table.ended.items() if end.failure and xpu not in rank_table.excused
        ]
        failed = rank_table.in_job(job, failed)
        time = self._control_queue.now
        foreground = [xpu for xpu in rank_table.rank_of if xpu not in rank_table.background]
        if rank_table.job_set.jobs[job].background and ended.issuperset(foreground):
            time = max(rank_table.ended[xpu].time for xpu in foreground)
        for xpu in rank_table.in_job(job, rank_table.running()):
            state = running.get(xpu)
            failure: Failure | None
            if state and state.unnoticed:
                failure = state.unnoticed
            elif xpu in mismatched:
                failure = next(iter(mismatched[xpu].values())).failure
            elif failed and (job in self._abort_at or not rank_table.killed.issuperset(failed)):
                failure = _stopped_by(rank_table.ranks(failed))
            elif xpu in rank_table.background:
                failure = None
            elif self.cancelled:
                # That is how an endless job is meant to end.
                failure = None if rank_table.job_set.is_endless else Failure.of(cause)
            else:
                doing = f": {describe_waits(state, rank_table, ended)}" if state else ""
                failure = Failure.of(type(cause)(f"{cause}{doing}"))
            rank_table.end(xpu, time, failure)

    def _lose_worker(self, lost: WorkerFailed) -> None:
        rank_table = self._rank_table
        for report in self._clock.reports:
            if isinstance(report, RankEnded):
                self._hear_end(report)
        for xpu in rank_table.running() or rank_table.last_holders():
            jobs = rank_table.job_set.jobs
            is_suspect = len(jobs) == 1 or jobs[rank_table.job_of[xpu]].program.runs_user_code
            is_cause = lost.rank is None or (lost.rank == rank_table.rank_of[xpu] and is_suspect)
            rank_table.end(
                xpu, self._control_queue.now, lost.failure if is_cause else _stopped_by([lost.rank or 0])
            )


def _stopped_by(ranks: list[int]) -> Failure:
    return Failure.of(Aborted(f"stopped because {name_ranks(ranks)} failed"))
