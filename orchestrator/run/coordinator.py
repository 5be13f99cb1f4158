"""The main loop of a run: advances the clock, runs the control queue, and decides how every rank ends.

The workers run in ticks of up to `MANAGEMENT_LATENCY`. Decisions are made only between ticks, when every
worker stands at the same time. What has happened by then does not depend on the placement, so neither does
any decision.

A rank normally ends by itself, and reports that. A rank that waits for what can never come has an error
raised in its wait, which its program may catch. `hang_analysis` finds those errors, either when the fabric
has drained or in an *audit* a little after a collective starts or a connection gives up. Ranks that still run
when their job is aborted, cancelled, deadlocked or out of time are ended from outside.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from fabriclab.core.errors import (
    Aborted,
    CollectiveMismatch,
    FabricError,
    PeerUnreachable,
    TimeLimit,
    name_ranks,
)
from fabriclab.core.failure import Failure
from fabriclab.core.units import DAY, MAX_TIME, NEVER, format_time
from fabriclab.model.counters import Activity
from fabriclab.model.management import (
    MANAGEMENT_LATENCY,
    DeviceSummary,
    FailWaits,
    FaultFired,
    GaveUp,
    GoesOnWithout,
    HeldBack,
    HostRequest,
    NoWay,
    RankEnded,
    RankState,
    Report,
    Silent,
    Stepped,
    TimeoutDue,
    WantsMeeting,
)
from fabriclab.model.tenancy import Hold
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.run.background import BackgroundJobs
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.run.hang_analysis import HangAnalyzer, Verdicts, describe_waits
from fabriclab.orchestrator.run.livelock import LivelockDetector
from fabriclab.orchestrator.run.pfc_deadlock import PfcDeadlockDetector
from fabriclab.orchestrator.run.script_hosts import ScriptHosts
from fabriclab.orchestrator.run.script_patience import POLLS_FOR_EVER, SCRIPT_TIME_LIMIT, ScriptPatience
from fabriclab.orchestrator.run.second_chances import SecondChances
from fabriclab.orchestrator.run.standstill import Standstill
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.runtime.protocol import Finish, Inspect, RankStates, Summaries

_TICK = MANAGEMENT_LATENCY
_DEFAULT_TIME_LIMIT = DAY
# An audit of the waits follows this long after a collective starts, or a connection gives up.
_AUDIT_DELAY = 100 * _TICK


class Coordinator:
    def __init__(
        self, control_plane: ControlPlane, time_limit: int | None, *, flows_may_outlast: bool
    ) -> None:
        """With `flows_may_outlast`, a job of flows that the time limit stops has not failed."""
        self.control_plane = control_plane
        self.steps = 0
        self.payload = 0
        # This stays None if a worker fails, since the counters are lost with it.
        self.summaries: list[DeviceSummary] | None = None
        # Whether the run went on until nothing was due.
        self.drained = False
        self.cancelled = False
        # Whether the time limit has stopped the run, where flows may outlast it.
        self.has_cut_flows_short = False
        self._flows_may_outlast = flows_may_outlast
        self._clock = control_plane.clock
        self._control_queue = control_plane.control_queue
        self._rank_table = control_plane.rank_table
        self._hang_analyzer = HangAnalyzer(
            control_plane.wiring, control_plane.rank_table, control_plane.broken_parts
        )
        self._pfc_deadlock = PfcDeadlockDetector(
            control_plane.wiring, control_plane.control_queue, control_plane.give_up
        )
        self._livelock = LivelockDetector(control_plane.wiring.xpus) if time_limit is None else None
        self.standstill = Standstill()
        self._runs_scripts = self._rank_table.job_set.runs_scripts
        self._script_hosts = ScriptHosts(control_plane)
        self._script_patience = ScriptPatience(self._rank_states)
        usual_limit = SCRIPT_TIME_LIMIT if self._runs_scripts else _DEFAULT_TIME_LIMIT
        self._time_limit = usual_limit if time_limit is None else min(time_limit, MAX_TIME)
        # When the run is stopped. It is the time limit, unless the hostile schedule has had that put off.
        self._deadline = self._time_limit
        self._second_chances = SecondChances(control_plane)
        self._background = BackgroundJobs(control_plane)
        # By job: when it is to be stopped, since one of its ranks has failed.
        self._abort_at: dict[int, int] = {}
        # The jobs that were stopped while others went on.
        self._stopped: set[int] = set()
        # The jobs in which a rank failed by itself. That explains why the other ranks wait.
        self._explained: set[int] = set()
        self._is_audit_scheduled = False

    def run(self, on_tick: Callable[[], None]) -> None:
        # Every exchange with the workers is a round of the crash log, so that a crash can be replayed.
        crash_log = self.control_plane.crash_log
        try:
            crash_log.start()
            crash_log.round(self.control_plane.faults.start)
            cause = None
            crashes_before = 0
            # A crash gives the survivors something to do, so the run goes on even if it was about to end.
            while cause is None or crashes_before != len(crash_log.log):
                crashes_before = len(crash_log.log)
                cause = crash_log.round(self._advance)
                on_tick()
            states = [] if self._rank_table.all_ended else crash_log.round(self._rank_states)
            jobs = self._rank_table.job_set.jobs
            # Background jobs come last, since they end at the time when the foreground did.
            for job in sorted(range(len(jobs)), key=lambda number: jobs[number].background):
                self._end_running_ranks(job, cause, states)
            # A program that was held part way through a collective leaves things behind, which are no leak.
            if self._stopped or self._background.held:
                self.drained = False
            # Whatever is still on its way would otherwise turn up in a standing cluster's next job.
            crash_log.round(partial(self._clock.settle, 0))
            finish = Finish(self._control_queue.now)
            answers = crash_log.round(partial(self._clock.ask_all, finish, Summaries))
            self.summaries = [device for answer in answers for device in answer.devices]
        except WorkerFailed as failed:
            self._on_worker_failed(failed)

    def _advance(self) -> FabricError | None:
        """Runs one tick, or one action of the control queue.

        Returns None while the run goes on, and at its end the error for any ranks that still run.
        """
        clock = self._clock
        control_queue = self._control_queue
        self.control_plane.faults.is_over = self._rank_table.all_ended
        if self.cancelled:
            return Aborted("the job was cancelled")
        if self._background.are_all_that_runs:
            self.drained = False
            return Aborted("the foreground jobs have ended")
        self.drained = not self.control_plane.has_work
        if self.drained:
            return None if self._fail_hopeless_waits() else self.control_plane.why_nothing_is_left()
        abort_at = min(
            (time for job, time in self._abort_at.items() if job not in self._stopped), default=NEVER
        )
        due = clock.next_due
        stop = min(abort_at, self._deadline + 1)
        if min(due, control_queue.next_due) >= stop:
            control_queue.now = max(control_queue.now, min(abort_at, self._deadline))
            is_out_of_time = abort_at > self._deadline
            if not is_out_of_time and self._stop_failed_jobs():
                return None
            if is_out_of_time and not self._flows_may_outlast and self._second_chances.excuses_time_limit():
                self._deadline = min(2 * self._time_limit, NEVER - 1)
                return None
            self.has_cut_flows_short = self._flows_may_outlast and is_out_of_time
            problem = f"the job passed its time limit of {format_time(self._time_limit)}"
            return TimeLimit(self.control_plane.with_managers_absence(problem))
        if control_queue.next_due <= due:
            control_queue.run_next()
            return None
        end_of_tick = due - due % _TICK + _TICK
        end = min(end_of_tick, stop, control_queue.next_due)
        clock.advance_to(end)
        control_queue.now = end
        self._handle_reports()
        return self._on_activity(clock.activity.take(), end)

    def _on_activity(self, activity: Activity, now: int) -> TimeLimit | None:
        """Takes in what the devices did in one tick. Returns an error if the job is getting nowhere."""
        self.steps += activity.steps
        self.payload += activity.payload
        if activity.wakeups:
            self._background.on_foreground_ran()
        if activity.all_wakeups:
            self.control_plane.managers.on_programs_ran()
            self.control_plane.faults.wake()
        if activity.calls:
            self._schedule_audit()
        give_up = max(self.control_plane.give_up, self.control_plane.managers.least_give_up)
        self.standstill.note(now, activity, give_up)
        # A time limit of the user's own takes the place of both detectors.
        if self._livelock is None:
            return None
        if activity.news:
            self._second_chances.on_progress()
        if self._runs_scripts:
            self._script_patience.note(now, activity)
        complaint = self._livelock.complaint(activity)
        if complaint and self._runs_scripts:
            complaint = POLLS_FOR_EVER
        if complaint and self._excuses_polling(now):
            self._livelock = LivelockDetector(self.control_plane.wiring.xpus)
            complaint = None
        complaint = complaint or self.standstill.complaint(give_up)
        return TimeLimit(self.control_plane.with_managers_absence(complaint)) if complaint else None

    def _excuses_polling(self, now: int) -> bool:
        if self._runs_scripts and self._script_patience.excuses_polling(now):
            return True
        return self._second_chances.excuses_polling()

    def _stop_failed_jobs(self) -> bool:
        """Stops the jobs whose time to abort has come, and returns True.

        If no other foreground job still runs, it returns False instead, and the whole run ends.
        """
        rank_table = self._rank_table
        now = self._control_queue.now
        failed = {job for job, time in self._abort_at.items() if time <= now and job not in self._stopped}
        if all(
            rank_table.job_of[xpu] in failed or xpu in rank_table.background for xpu in rank_table.running()
        ):
            return False
        states = self._rank_states()
        for job in sorted(failed):
            for xpu in rank_table.in_job(job, rank_table.running()):
                self.control_plane.devices.order(xpu, Hold(held=True))
            self._end_running_ranks(job, Aborted("the job has failed"), states)
        self._stopped |= failed
        return True

    def _handle_reports(self) -> None:
        if not self._clock.reports:
            return
        reports = self._clock.reports
        self._clock.reports = []
        # The order must not depend on which worker sent each. The names of the classes break ties.
        for report in sorted(reports, key=lambda each: (each.time, type(each).__name__, each.address)):
            self._on_report(report)
        self.control_plane.review_regroupings()

    def _on_report(self, report: Report) -> None:
        control_plane = self.control_plane
        if isinstance(report, RankEnded):
            self._on_rank_ended(report)
        elif isinstance(report, Silent):
            control_plane.managers.of(report.address).on_silence(report.time)
        elif isinstance(report, GaveUp):
            self._on_give_up(report)
        elif isinstance(report, NoWay):
            self._control_queue.note(
                EventKind.GAVE_UP, f"xpu{report.address} on xpu{report.peer}", report.time
            )
            self._note_parted(report.address, report.peer)
        elif isinstance(report, HeldBack):
            self._pfc_deadlock.on_held_back(report)
            if report.gave_queue_up and control_plane.links.on_watchdog_trip(report.channel):
                control_plane.managers.of(report.address).on_silence(report.time)
        elif isinstance(report, FaultFired):
            control_plane.faults.note_fired(report.fault, report.time)
        elif isinstance(report, Stepped):
            control_plane.faults.on_step(report.steps, report.time)
        elif isinstance(report, HostRequest):
            self._script_hosts.on_request(report)
        elif isinstance(report, TimeoutDue):
            self._second_chances.on_timeout_due(report.until)
        elif isinstance(report, WantsMeeting):
            control_plane.meetings.note_ask(report)
        elif isinstance(report, GoesOnWithout):
            control_plane.meetings.note_going_on(report)
        else:
            control_plane.shrink_arbiter.note_ask(report)

    def _on_give_up(self, report: GaveUp) -> None:
        control_plane = self.control_plane
        wiring = control_plane.wiring
        if wiring.is_switch(report.address) or wiring.is_switch(report.peer):
            control_plane.managers.of(report.address).on_silence(report.time)
            control_plane.managers.of(report.address).on_engine_given_up(report.time)
            return
        what = f"{wiring.names[report.address]} on {wiring.names[report.peer]}"
        self._control_queue.note(EventKind.GAVE_UP, what, report.time)
        if wiring.has_relays:
            manager = control_plane.managers.of(report.address)
            manager.on_connection_given_up(report.time, report.address, report.peer)
        else:
            self._note_parted(report.address, report.peer)

    def _note_parted(self, xpu: int, peer: int) -> None:
        """The two xPUs will exchange nothing more."""
        self._hang_analyzer.note_give_up(xpu, peer)
        self._hang_analyzer.note_dead_links(self.control_plane.useless_channels())
        self.control_plane.shrink_arbiter.note_give_up(xpu, peer)
        self._schedule_audit()

    def _on_rank_ended(self, report: RankEnded) -> None:
        job = self._rank_table.job_of[report.address]
        if job in self._stopped:
            return  # A paused xPU hears late that it is to stop.
        if report.failure and report.failure.is_a(PeerUnreachable):
            message = "; ".join(filter(None, [report.failure.message, self._pfc_deadlock.found]))
            message = self.control_plane.with_managers_absence(message)
            report = replace(report, failure=replace(report.failure, message=message))
        self._rank_table.ended[report.address] = report
        if report.failure is None:
            return
        abort_at = report.time + _TICK
        if report.failure.is_a(PeerUnreachable, CollectiveMismatch):
            # These errors seldom hit one rank alone, so the others get time to meet them too.
            abort_at += 2 * self.control_plane.give_up
        else:
            self._explained.add(job)
        self._abort_at[job] = min(self._abort_at.get(job, NEVER), abort_at)

    @property
    def _needs_hang_analysis(self) -> bool:
        return len(self._explained) < len(self._rank_table.job_set.jobs)

    def _states_to_analyse(self) -> list[RankState]:
        """Leaves out the programs that are held, since no error could be raised in them."""
        skipped_jobs = self._explained | self._stopped
        job_of = self._rank_table.job_of
        return [
            state
            for state in self._rank_states()
            if job_of[state.address] not in skipped_jobs and state.address not in self._background.held
        ]

    def _rank_states(self) -> list[RankState]:
        answers = self._clock.ask_all(Inspect(), RankStates)
        states = [state for answer in answers for state in answer.states]
        states.sort(key=lambda each: each.address)
        self._hang_analyzer.note_states(states)
        return states

    def _schedule_audit(self) -> None:
        if not self._is_audit_scheduled:
            self._is_audit_scheduled = True
            self._control_queue.at(self._control_queue.now + _AUDIT_DELAY, Phase.AUDIT, self._audit)

    def _audit(self) -> None:
        """Fails the waits that can never end, without waiting for the fabric to drain.

        A program's own timer, such as that of `wait_for`, would otherwise fire first and hide the cause.
        """
        self._is_audit_scheduled = False
        if self._needs_hang_analysis and not self._rank_table.all_ended:
            states = self._states_to_analyse()
            dead_channels = self.control_plane.useless_channels()
            self._send_verdicts(self._hang_analyzer.certain_verdicts(states, dead_channels))

    def _fail_hopeless_waits(self) -> bool:
        """Raises errors in the waits that have a cause, and says whether there were any."""
        if self._rank_table.all_ended or not self._needs_hang_analysis:
            return False
        self._hang_analyzer.note_dead_links(self.control_plane.useless_channels())
        states = self._states_to_analyse()
        meetings = self.control_plane.meetings
        return (
            self._send_verdicts(self._hang_analyzer.verdicts(states))
            or self._script_hosts.move_on_to_a_timeout(states, before=meetings.first_deadline)
            or meetings.await_first_timeout()
        )

    def _send_verdicts(self, verdicts: Verdicts) -> bool:
        for xpu, failures in verdicts.items():
            self.control_plane.devices.order(xpu, FailWaits(failures), _TICK)
        return bool(verdicts)

    def _end_running_ranks(self, job: int, cause: FabricError, states: list[RankState]) -> None:
        """Ends them from outside, each with the most specific error that is known for it."""
        rank_table = self._rank_table
        ended = set(self._rank_table.ended)
        running = {state.address: state for state in states if state.address not in ended}
        mismatched = self._hang_analyzer.mismatches(states)
        failed = [xpu for xpu, state in running.items() if state.unnoticed]
        failed += [
            xpu for xpu, end in rank_table.ended.items() if end.failure and xpu not in rank_table.excused
        ]
        failed = rank_table.in_job(job, failed)
        time = self._control_queue.now
        foreground = [xpu for xpu in rank_table.rank_of if xpu not in rank_table.background]
        if rank_table.job_set.jobs[job].background and ended.issuperset(foreground):
            time = max(rank_table.ended[xpu].time for xpu in foreground)
        program = rank_table.job_set.jobs[job].program
        may_outlast = self.has_cut_flows_short and program.may_outlast_a_time_limit
        for xpu in rank_table.in_job(job, rank_table.running()):
            state = running.get(xpu)
            failure: Failure | None
            if state and state.unnoticed:
                failure = state.unnoticed
            elif xpu in mismatched:
                failure = next(iter(mismatched[xpu].values())).failure
            elif failed and (job in self._abort_at or not rank_table.killed.issuperset(failed)):
                failure = _stopped_by(rank_table.ranks(failed))
            elif xpu in rank_table.background or may_outlast:
                failure = None
            elif self.cancelled:
                # That is how an endless job is meant to end.
                failure = None if rank_table.job_set.is_endless else Failure.of(cause)
            else:
                doing = f": {describe_waits(state, rank_table, ended)}" if state else ""
                failure = Failure.of(type(cause)(f"{cause}{doing}"))
            rank_table.end(xpu, time, failure)

    def _on_worker_failed(self, failed: WorkerFailed) -> None:
        """The run cannot go on. The rank that is to blame gets the error, and the others are aborted."""
        rank_table = self._rank_table
        jobs = rank_table.job_set.jobs
        for report in self._clock.reports:
            if isinstance(report, RankEnded):
                self._on_rank_ended(report)
        for xpu in rank_table.running() or rank_table.last_holders():
            # Ranks repeat from job to job. Of several jobs, only one with a user's code can stall a worker.
            is_suspect = len(jobs) == 1 or jobs[rank_table.job_of[xpu]].program.runs_user_code
            if failed.rank is None or (failed.rank == rank_table.rank_of[xpu] and is_suspect):
                failure = failed.failure
            else:
                failure = _stopped_by([failed.rank])
            rank_table.end(xpu, self._control_queue.now, failure)


def _stopped_by(ranks: list[int]) -> Failure:
    return Failure.of(Aborted(f"stopped because {name_ranks(ranks)} failed"))
