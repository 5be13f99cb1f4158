"""The cluster's main thread: it runs jobs, applies live faults, and kills and restarts workers to match.

The same workers build new devices for each job. So a job leaves nothing behind, and has the digest of a run
of its own. Only live faults carry over, as `live_faults` explains.

No other thread may touch the workers. The control server and the metrics exporter hand their work to this one
with `call_soon`. It is done between jobs, or between two rounds of a job's clock, when all workers stand at
the same virtual time.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from fabriclab.core.errors import Aborted, ConfigError
from fabriclab.core.units import US, format_time
from fabriclab.model.counters import Counters, total
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.archive import Archive
from fabriclab.orchestrator.cluster.disclosure import WITHHELD, is_private
from fabriclab.orchestrator.cluster.event_log import EventLog
from fabriclab.orchestrator.cluster.interrupts import noting_interrupts
from fabriclab.orchestrator.cluster.job_errors import note_exception, unmet_expectations
from fabriclab.orchestrator.cluster.jobs import CANCELLED, DONE, FAILED, ClusterJob, JobQueue
from fabriclab.orchestrator.cluster.live_drains import require_possible
from fabriclab.orchestrator.cluster.live_faults import LiveFault, LiveFaults, read_live
from fabriclab.orchestrator.cluster.live_rollouts import ClusterFirmware
from fabriclab.orchestrator.cluster.messages import Observed
from fabriclab.orchestrator.cluster.observing import seen_of_ended, seen_of_running
from fabriclab.orchestrator.cluster.running import RunningJob
from fabriclab.orchestrator.cluster.workers import ClusterWorkers
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.load import Drill
from fabriclab.orchestrator.experiments.drill.schema import Expect
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.run.coordinator import Coordinator
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.orchestrator.workers.wakeup import Wakeup

T = TypeVar("T")

# The speed of virtual time is worked out from this many samples, taken this far apart in wall time.
_PACE_SAMPLES = 8
_PACE_SECONDS = 0.25


class Stopped(BaseException):
    """Unwinds whatever the main thread is doing, once `down` has been asked for."""


class PaceSample(NamedTuple):
    wall_seconds: float
    virtual_ps: int


class Cluster:
    def __init__(
        self, topology: Topology, workers: ClusterWorkers, event_log: EventLog, archive: Archive
    ) -> None:
        self.topology = topology
        self.workers = workers
        self.event_log = event_log
        self.jobs = JobQueue(archive)
        self.live = LiveFaults(topology)
        self.firmware = ClusterFirmware(topology, self.live)
        self._archive = archive
        # What was seen of the running job when `down` cut it short.
        self._last_seen: Observed | None = None
        self.is_up = False
        self.should_stop = False
        self.running: RunningJob | None = None
        # That of the run on the workers: a job, or its drill's second run, which is without faults.
        self.control_plane: ControlPlane | None = None
        self.is_without_faults = False
        self._was_interrupted = False
        # The totals of the jobs that have ended.
        self.counters = Counters()
        # Called with each job's final state, and with its observation if it has one.
        self.on_job_end: Callable[[str, Observation | None], None] = lambda *_: None
        self.pace: deque[PaceSample] = deque(maxlen=_PACE_SAMPLES)
        self._pending_calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wakeup = Wakeup()

    def wake(self) -> None:
        """Makes the main thread look for work. Any thread may call this."""
        self._wakeup.set()

    def call_soon(self, action: Callable[[], T]) -> Future[T]:
        """Has the main thread call `action` once all workers stand at one time. Any thread may call this."""
        done = Future[T]()
        self._pending_calls.append((action, done))
        self.wake()
        return done

    def serve(self, join_seconds: float, on_up: Callable[[], None]) -> None:
        with contextlib.suppress(Stopped), noting_interrupts(self._note_interrupt):
            self.workers.wait_and_start(self._sleep, join_seconds, self._check_stop)
            self.is_up = True
            self.event_log.write("up", f"{self.topology.name}, with {len(self.workers.names)} workers")
            on_up()
            while True:
                self._handle_pending()
                self._reconcile_workers()
                if self.workers.has_changes:
                    continue
                if record := self.jobs.start_next():
                    self._run(record)
                else:
                    self._sleep(self._seconds_until_a_fault_ends())

    def observed(self) -> Observed:
        """The running job, or else the latest. It reads the workers, so other threads use `call_soon`."""
        if self.running:
            return seen_of_running(self.running)
        for record in reversed(self.jobs.all()):
            if seen := seen_of_ended(record.view):
                return seen
        return self._archive.latest_seen()

    def _seconds_until_a_fault_ends(self) -> float | None:
        if self.live.next_end == math.inf:
            return None
        return max(self.live.next_end - time.monotonic(), 0.001)

    def _note_interrupt(self) -> None:
        self._was_interrupted = True

    def _sleep(self, seconds: float | None) -> None:
        """The wake-up is cleared only here, and the caller then looks for work, so no `wake` is missed."""
        self.workers.idle(self._wakeup.descriptor, seconds)
        self._wakeup.clear()

    def _check_stop(self) -> None:
        if self.should_stop:
            raise Stopped

    def _reconcile_workers(self) -> None:
        """Runs between jobs. Afterwards each worker is either ready, or has all its devices killed."""
        self.workers.keep_dead_only(self.live.killed())
        self._count_as_killed(self.workers.take_lost())
        self._count_as_killed(self.workers.missing(self.live.killed()))

    def _count_as_killed(self, deaths: list[tuple[list[str], str]]) -> None:
        """A worker that is lost becomes a live `kill` of its devices, so that later jobs find them dead."""
        for devices, how in deaths:
            self.live.take_effect(self._read_fault({"kill": devices}))
            # A running job has seen that death for itself.
            if not self.running:
                self.event_log.write("fault", how)

    def _handle_pending(self) -> None:
        self._check_stop()
        if self.workers.has_changes:
            self._handle_worker_changes()
        while self._pending_calls:
            action, done = self._pending_calls.popleft()
            try:
                done.set_result(action())
            except ConfigError as error:
                done.set_exception(error)
        for live in self.live.in_force + self.live.armed:
            if time.monotonic() >= live.ends_at:
                self._end(live)

    def _handle_worker_changes(self) -> None:
        self._count_as_killed(self.workers.take_lost())
        for devices in self.workers.take_rejoined():
            restart = self._read_fault({"restart": devices})
            # An xPU waits for its NIC's container, and a NIC for its xPU's.
            if self._can_restart(restart):
                self._inject(restart)

    def _can_restart(self, live: LiveFault) -> bool:
        return self.workers.has_workers_for(self.live.returning_with(live.fault.devices))

    def _read_fault(self, written: dict[str, object]) -> LiveFault:
        return read_live(Document.of(written, "fault"), self.topology, None)

    def inject(self, live: LiveFault) -> str:
        """Gives the answer for the client."""
        control_plane = self.running.control_plane if self.running else None
        require_possible(live, self.live, self.topology.wiring, control_plane)
        self.firmware.require_possible(live, control_plane)
        if live.fault.rollout and not (self.running or live.waits_for_a_job):
            answer = self._log_and_tell("injected", str(live.fault))
            return f"{answer}; {self.firmware.roll_out_with_no_job(live.fault.rollout, self.event_log)}"
        built_in = None if live.waits_for_a_job else self.live.built_in_against(live.fault)
        if built_in and not self.running:
            raise ConfigError(
                f"{live.fault.key}: every job gets '{built_in}' from the cluster's topology; "
                "bring the cluster up without that, and inject it with fault"
            )
        answer = self._inject(live)
        if built_in:
            answer += f"; the next job gets '{built_in}' again"
        return answer

    def _inject(self, live: LiveFault) -> str:
        if live.fault.is_repair:
            self.workers.require_workers_for(self.live.returning_with(live.fault.devices))
        else:
            self.live.require_room_for(live)
        if self.running:
            self.running.inject(live)
        if live.waits_for_a_job:
            self.live.armed.append(live)
            which = "this" if self.running else "the next"
            return self._log_and_tell("armed", f"{live.fault}, for {which} job")
        if live.fault.rollout:
            self.live.armed.append(live)
        self.live.take_effect(live)
        if not self.running:
            return self._inject_between_jobs(live)
        job_start = self.running.record.start or 0
        at = self.running.next_tick
        what = f"{live.fault}, {format_time(at)} into the job"
        return self._log_and_tell("injected", what, at=job_start + at)

    def _inject_between_jobs(self, live: LiveFault) -> str:
        entry = live.fault.entry
        what = str(live.fault)
        if entry.duration and not live.lasts:
            what += "; over at once, with no job"
        answer = self._log_and_tell("injected", what)
        # A restart needs a new process, so the old one is killed here and replaced below.
        restarted = set(live.fault.restarted_devices)
        self.workers.keep_dead_only(self.live.killed() | restarted)
        if not live.lasts:
            # With no job, virtual time jumps to the end of the fault's last repeat.
            repeats = (entry.times or 1) - 1
            self.event_log.now += (entry.every or 0) * repeats + (entry.duration or 0)
        self._reconcile_workers()
        if restarted & self.live.killed():
            answer += "; but a worker is away or did not start, so its devices stay dead"
        return answer

    def clear_faults(self) -> str:
        faults = self.live.in_force + self.live.armed
        ended = [live for live in faults if self._can_restart(live)]
        for live in ended:
            self._end(live)
        return f"ended {len(ended)} of {len(faults)} live faults"

    def _end(self, live: LiveFault) -> None:
        self.live.remove(live)
        if self.running:
            self.running.end(live)
        self.event_log.write("cleared", str(live.fault))

    def _log_and_tell(self, event: str, what: str, at: int | None = None) -> str:
        self.event_log.write(event, what, at)
        return f"{event} {what}"

    def _run(self, record: ClusterJob) -> None:
        event_log = self.event_log
        view = record.view
        record.start = event_log.now
        event_log.job = view.number
        event_log.write("started", record.what)
        try:
            ok = self._run_and_check(record)
        except BaseException as error:
            if isinstance(error, Stopped) or self._was_interrupted:
                event_log.write(CANCELLED, "the cluster is stopping")
                self._archive_job(record, CANCELLED)
                event_log.job = None
                raise
            # One job's trouble, even a bug of ours, does not take the cluster with it.
            ok = False
            note_exception(view, error)
            self.workers.kill_all()
        if record.should_stop:
            state = CANCELLED
        elif ok:
            state = DONE
        else:
            state = FAILED
        if view.error:
            public = f"{view.error_type}: {WITHHELD}" if is_private(view) else None
            event_log.write(state, f"{view.error_type}: {view.error}", public=public)
        else:
            event_log.write(state, f"digest {view.digest}")
        self._finish(record, state)

    def _finish(self, record: ClusterJob, state: str) -> None:
        """Clears what belonged to the job, and only then shows clients that it has ended."""
        event_log = self.event_log
        view = record.view
        for live in self.live.armed:
            ending = "is unfinished; inject it again to go on" if live.fault.rollout else "never fired"
            event_log.write("warning", f"the fault '{live.fault}' {ending}")
        self.live.armed = []
        for live in self.live.in_force:
            live.number = None
        self.running = None
        record.end = event_log.now
        event_log.job = None
        self.control_plane = None
        self.is_without_faults = False
        self.pace.clear()
        self.on_job_end(state, packing.unpack(view.outcome).observation if view.outcome else None)
        self._archive_job(record, state)
        self.jobs.close(record, state)

    def _archive_job(self, record: ClusterJob, state: str) -> None:
        view = replace(record.view, state=state)
        try:
            self._archive.add_job(view, seen_of_ended(view) or self._last_seen)
        except OSError as error:
            self.event_log.complain(
                f"job {view.number} will be lost once the cluster is down: {error.strerror}"
            )

    def _run_and_check(self, record: ClusterJob) -> bool:
        job = RunningJob(record, self.live, self.firmware, self.topology.name, self.workers.processes)
        view = record.view
        try:
            outcome = self._run_on_workers(job.run, partial(self._on_round, job), record)
        finally:
            if self.running:
                self.firmware.keep(job.installed())
        self.running = None
        self.event_log.now = (record.start or 0) + round(outcome.result.time_us * US)
        view.digest = outcome.result.digest
        view.outcome = packing.pack(outcome)
        view.failure_kinds = sorted({failure.kind for failure in outcome.failures.values()})
        view.ran_to_its_end = not job.was_cut_short
        view.all_faults_fired = view.ran_to_its_end and all(
            fault.fired_us is not None for fault in outcome.result.faults
        )
        if failure := outcome.first_failure():
            view.raised = failure.kind
            view.error_type = failure.kind
            view.error = failure.message
        if record.submitted.drill is None or record.should_stop:
            return outcome.result.ok
        name, expect = record.submitted.drill
        drill = Drill(name, job.run, Expect.model_validate(expect))
        without_faults = self._run_without_faults(drill.without_faults(), record)
        report = DrillReport(drill, outcome, without_faults)
        view.without_faults = packing.pack(report.clean)
        if not report.ok and not record.should_stop:
            view.error_type = "ExpectationFailed"
            view.error = unmet_expectations(report)
        return report.ok

    def _run_without_faults(self, run: Run, record: ClusterJob) -> Outcome:
        """A drill's second run. The workers that live faults keep dead are started for as long as it runs."""
        if not self.workers.absent():
            self.is_without_faults = True
            self.workers.keep_dead_only(set())
            if not self.workers.missing(set()):
                run.processes = self.workers.processes
                return self._run_on_workers(
                    run, lambda coordinator: self._check_cancelled(record, coordinator), None
                )
            self.is_without_faults = False
            self.workers.keep_dead_only(self.live.killed())

        def check_cancelled(*_: object) -> None:
            self._check_stop()
            if record.should_stop:
                raise Aborted("the job was cancelled")

        # With a worker missing it runs on this machine, where a user's code gets a process of its own.
        run.processes = 1 if run.job_set.runs_user_code else 0
        return run.execute(check_cancelled)

    def _run_on_workers(
        self, run: Run, on_round: Callable[[Coordinator], None], record: ClusterJob | None
    ) -> Outcome:
        """Runs on the cluster's workers. `record` is None for a drill's second run."""
        deaths = record.submitted.deaths if record else ()
        with self.workers.pool_for(run.processes) as pool:
            outcome = run.execute_on(
                pool, on_round, keep_logs=record is not None, deaths=deaths, standing=True
            )
        self.control_plane = None
        self.counters = total([self.counters, *(each.counters for each in outcome.devices)])
        # A run has no digest if its workers gave no final summaries, so their state is unknown.
        if outcome.result.digest is None:
            self.workers.kill_all()
        self.workers.kill_after_user_code(run.job_set)
        return outcome

    def _check_cancelled(self, record: ClusterJob, coordinator: Coordinator) -> None:
        self.control_plane = coordinator.control_plane
        coordinator.cancelled = record.should_stop
        self._check_stop()

    def _on_round(self, job: RunningJob, coordinator: Coordinator) -> None:
        job.coordinator = coordinator
        self.running = job
        self._log_progress(job)
        for live in list(filter(job.has_fired, self.live.armed)):
            self.live.armed.remove(live)
            self.live.take_effect(live)
        job.note_progress()
        try:
            self._check_cancelled(job.record, coordinator)
            self._handle_pending()
        except Stopped:
            # A worker that is lost just now must not keep the cluster from stopping.
            with contextlib.suppress(WorkerFailed):
                self._last_seen = seen_of_running(job)
            raise

    def _log_progress(self, job: RunningJob) -> None:
        """Moves the cluster's virtual time on, and logs the job's events and prints since the last round."""
        event_log = self.event_log
        control_queue = job.control_plane.control_queue
        logs = job.control_plane.clock.logs
        start = job.record.start or 0
        event_log.now = start + control_queue.now
        if not self.pace or time.monotonic() - self.pace[-1].wall_seconds > _PACE_SECONDS:
            self.pace.append(PaceSample(time.monotonic(), event_log.now))
        for event in control_queue.timeline[job.events_logged :]:
            event_log.write(event.kind, event.what, at=start + event.time)
        for at, device, kind, fields in logs[job.lines_logged :]:
            if kind == "printed":
                text = f"{device}: {fields['text']}"
                event_log.write(kind, text, at=start + at, public=f"{device}: {WITHHELD}")
        job.events_logged = len(control_queue.timeline)
        job.lines_logged = len(logs)
