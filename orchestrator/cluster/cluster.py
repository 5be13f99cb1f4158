"""The cluster's main thread: it runs jobs, lets live faults in, and keeps the workers as those leave them."""

from __future__ import annotations

import contextlib
import math
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from msgspec.structs import replace

from fabriclab.core.errors import Aborted, ConfigError, FabricError
from fabriclab.core.units import US, format_time
from fabriclab.model.counters import Counters, total
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.archive import Archive
from fabriclab.orchestrator.cluster.disclosure import WITHHELD, is_private
from fabriclab.orchestrator.cluster.event_log import EventLog
from fabriclab.orchestrator.cluster.interrupts import noting_interrupts
from fabriclab.orchestrator.cluster.jobs import CANCELLED, DONE, FAILED, ClusterJob, JobQueue
from fabriclab.orchestrator.cluster.live_faults import LiveFault, LiveFaults, read_live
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


class Stopped(BaseException):
    """Unwinds whatever the main thread is doing, once `down` has been asked for."""


class Cluster:
    def __init__(
        self, topology: Topology, workers: ClusterWorkers, event_log: EventLog, archive: Archive
    ) -> None:
        self.topology = topology
        self.workers = workers
        self.event_log = event_log
        self.jobs = JobQueue(archive)
        self.live = LiveFaults(topology)
        self._archive = archive
        # What was seen of the running job when `down` cut it short.
        self._last_seen: Observed | None = None
        self.is_up = self.should_stop = False
        self.running: RunningJob | None = None
        # What the workers are running: a job, or its drill's second run, which is without faults.
        self.fabric: ControlPlane | None = None
        self.is_without_faults = False
        self._was_interrupted = False
        # Of the jobs that have ended.
        self.counters = Counters()
        # Hears how a job ended, and what was seen of it.
        self.on_job_end: Callable[[str, Observation | None], None] = lambda *_: None
        # Recent pairs of wall and virtual time.
        self.pace: deque[tuple[float, int]] = deque(maxlen=8)
        self._pending_calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wakeup = Wakeup()

    def wake(self) -> None:
        """From any thread: there is something to do."""
        self._wakeup.set()

    def call_soon(self, action: Callable[[], T]) -> Future[T]:
        """From any thread: has `action` done when all workers next stand at the same time."""
        self._pending_calls.append((action, done := Future[T]()))
        self.wake()
        return done

    def serve(self, join_seconds: float, on_up: Callable[[], None]) -> None:
        with contextlib.suppress(Stopped), noting_interrupts(self._note_interrupt):
            self.workers.assemble(self._rest, join_seconds, self._check_stop)
            self.is_up = True
            self.event_log.write("up", f"{self.topology.name}, with {len(self.workers.names)} workers")
            on_up()
            while True:
                self._attend()
                self._tend_workers()
                if self.workers.has_news:
                    continue
                if record := self.jobs.start_next():
                    self._run(record)
                else:
                    wait = self.live.next_end - time.monotonic()
                    self._rest(None if wait == math.inf else max(wait, 0.001))

    def observed(self) -> Observed:
        """The running job, or else the latest. As an call, since it asks the workers."""
        if self.running:
            return seen_of_running(self.running)
        ended = (seen_of_ended(record.view) for record in reversed(self.jobs.all()))
        return next(filter(None, ended), None) or self._archive.latest_seen()

    def _note_interrupt(self) -> None:
        self._was_interrupted = True

    def _rest(self, seconds: float | None) -> None:
        """The bell is silenced only here, and the caller then looks for work, so no ring goes unanswered."""
        self.workers.rest(self._wakeup.descriptor, seconds)
        self._wakeup.clear()

    def _check_stop(self) -> None:
        if self.should_stop:
            raise Stopped

    def _tend_workers(self) -> None:
        """Between jobs. Afterwards each worker either listens, or has all its devices under a live kill."""
        self.workers.leave_dead(self.live.killed())
        self._count_as_killed(self.workers.take_lost())
        self._count_as_killed(self.workers.missing(self.live.killed()))

    def _count_as_killed(self, deaths: list[tuple[list[str], str]]) -> None:
        for devices, how in deaths:
            self.live.take_effect(self._live({"kill": devices}))
            # A running job has seen that death for itself.
            if not self.running:
                self.event_log.write("fault", how)

    def _attend(self) -> None:
        self._check_stop()
        if self.workers.has_news:
            self._hear_of_workers()
        while self._pending_calls:
            action, done = self._pending_calls.popleft()
            try:
                done.set_result(action())
            except ConfigError as error:
                done.set_exception(error)
        for live in self.live.in_force + self.live.armed:
            if time.monotonic() >= live.ends_at:
                self._end(live)

    def _hear_of_workers(self) -> None:
        self._count_as_killed(self.workers.take_lost())
        for devices in self.workers.take_rejoined():
            restart = self._live({"restart": devices})
            # An xPU waits for its NIC's container, and a NIC for its xPU's.
            if self.workers.has_workers_for(restart.fault.devices):
                self._inject(restart)

    def _live(self, written: dict[str, object]) -> LiveFault:
        return read_live(Document.of(written, "fault"), self.topology, None)

    def inject(self, live: LiveFault) -> str:
        built_in = None if live.waits_for_a_job else self.live.built_in_against(live.fault)
        if built_in and not self.running:
            raise ConfigError(
                f"{live.fault.key}: every job gets '{built_in}' from the cluster's topology; "
                "bring the cluster up without that, and inject it with fault"
            )
        return self._inject(live) + (f"; the next job gets '{built_in}' again" if built_in else "")

    def _inject(self, live: LiveFault) -> str:
        if live.fault.is_repair:
            self.workers.require_workers_for(live.fault.devices)
        else:
            self.live.require_room()
        if self.running:
            self.running.inject(live)
        if live.waits_for_a_job:
            self.live.armed.append(live)
            return self._say("armed", f"{live.fault}, for {'this' if self.running else 'the next'} job")
        self.live.take_effect(live)
        if self.running:
            at = self.running.next_tick
            return self._say(
                "injected",
                f"{live.fault}, {format_time(at)} into the job",
                (self.running.record.start or 0) + at,
            )
        words = self._say(
            "injected",
            str(live.fault)
            + ("" if live.lasts or not live.fault.entry.duration else "; over at once, with no job"),
        )
        revived = set(live.fault.restarted_devices)
        self.workers.leave_dead(self.live.killed() | revived)
        if not live.lasts:
            entry = live.fault.entry
            self.event_log.now += (entry.duration or 0) + (entry.every or 0) * ((entry.times or 1) - 1)
        self._tend_workers()
        if revived & self.live.killed():
            words += "; but a worker is away or did not start, so its devices stay dead"
        return words

    def clear_faults(self) -> str:
        faults = self.live.in_force + self.live.armed
        ended = [live for live in faults if self.workers.has_workers_for(live.fault.devices)]
        for live in ended:
            self._end(live)
        return f"ended {len(ended)} of {len(faults)} live faults"

    def _end(self, live: LiveFault) -> None:
        self.live.remove(live)
        if self.running:
            self.running.end(live)
        self.event_log.write("cleared", str(live.fault))

    def _say(self, event: str, what: str, at: int | None = None) -> str:
        self.event_log.write(event, what, at)
        return f"{event} {what}"

    def _run(self, record: ClusterJob) -> None:
        event_log = self.event_log
        view = record.view
        record.start = event_log.now
        event_log.job = view.number
        event_log.write("started", record.what)
        try:
            ok = self._run_and_judge(record)
        except BaseException as error:
            if isinstance(error, Stopped) or self._was_interrupted:
                event_log.write(CANCELLED, "the cluster is stopping")
                self._keep(record, CANCELLED)
                event_log.job = None
                raise
            # One job's trouble, even a bug of ours, does not take the cluster with it.
            view.error_type = type(error).__name__
            ok = False
            if view.outcome is None:
                view.raised = view.error_type
                view.ran_to_its_end = True
            view.error = str(error) if isinstance(error, FabricError) else traceback.format_exc()
            self.workers.start_over()
        state = CANCELLED if record.should_stop else DONE if ok else FAILED
        if view.error:
            public = f"{view.error_type}: {WITHHELD}" if is_private(view) else None
            event_log.write(state, f"{view.error_type}: {view.error}", public=public)
        else:
            event_log.write(state, f"digest {view.digest}")
        for live in self.live.armed:
            event_log.write("warning", f"the fault '{live.fault}' never fired")
        self.live.armed = []
        for live in self.live.in_force:
            live.number = None
        self.running = None
        record.end = event_log.now
        event_log.job = None
        self.fabric = None
        self.is_without_faults = False
        self.pace.clear()
        self.on_job_end(state, packing.unpack(view.outcome).observation if view.outcome else None)
        self._keep(record, state)
        self.jobs.close(record, state)

    def _keep(self, record: ClusterJob, state: str) -> None:
        view = replace(record.view, state=state)
        try:
            self._archive.add_job(view, seen_of_ended(view) or self._last_seen)
        except OSError as error:
            self.event_log.complain(
                f"job {view.number} will be lost once the cluster is down: {error.strerror}"
            )

    def _run_and_judge(self, record: ClusterJob) -> bool:
        job = RunningJob(record, self.live, self.topology.name, self.workers.processes)
        view = record.view
        outcome = self._conduct(job.run, lambda coordinator: self._on_round(job, coordinator), record)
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
        drill = Drill(record.submitted.drill[0], job.run, Expect.model_validate(record.submitted.drill[1]))
        report = DrillReport(drill, outcome, self._run_without_faults(drill.without_faults(), record))
        view.without_faults = packing.pack(report.clean)
        if not report.ok and not record.should_stop:
            view.error_type = "ExpectationFailed"
            view.error = _unmet(report)
        return report.ok

    def _run_without_faults(self, run: Run, record: ClusterJob) -> Outcome:
        if not self.workers.absent():
            self.is_without_faults = True
            self.workers.leave_dead(set())
            if not self.workers.missing(set()):
                run.processes = self.workers.processes
                return self._conduct(run, lambda coordinator: self._obey(record, coordinator), None)
            self.is_without_faults = False
            self.workers.leave_dead(self.live.killed())

        def obey(*_: int) -> None:
            self._check_stop()
            if record.should_stop:
                raise Aborted("the job was cancelled")

        # With a worker missing it runs on this machine, where a user's code gets a process of its own.
        run.processes = int(run.job_set.runs_user_code)
        return run.execute(obey)

    def _conduct(
        self, run: Run, on_round: Callable[[Coordinator], None], record: ClusterJob | None
    ) -> Outcome:
        deaths = record.submitted.deaths if record else ()
        with self.workers.pool_for(run.processes) as pool:
            outcome = run.execute_on(
                pool, on_round, keep_logs=record is not None, deaths=deaths, standing=True
            )
        self.fabric = None
        self.counters = total([self.counters, *(each.counters for each in outcome.devices)])
        if outcome.result.digest is None:
            self.workers.start_over()
        self.workers.retire_hosts_of(run.job_set)
        return outcome

    def _obey(self, record: ClusterJob, coordinator: Coordinator) -> None:
        self.fabric = coordinator.control_plane
        coordinator.cancelled = record.should_stop
        self._check_stop()

    def _on_round(self, job: RunningJob, coordinator: Coordinator) -> None:
        job.coordinator = coordinator
        self.running = job
        fabric = coordinator.control_plane
        start = job.record.start or 0
        self.event_log.now = start + fabric.control_queue.now
        if not self.pace or time.monotonic() - self.pace[-1][0] > 0.25:
            self.pace.append((time.monotonic(), self.event_log.now))
        for event in fabric.control_queue.timeline[job.events_told :]:
            self.event_log.write(event.kind, event.what, start + event.time)
        for at, who, event_, fields in fabric.clock.logs[job.lines_told :]:
            if event_ == "printed":
                self.event_log.write(
                    event_, f"{who}: {fields['text']}", start + at, public=f"{who}: {WITHHELD}"
                )
        job.events_told = len(fabric.control_queue.timeline)
        job.lines_told = len(fabric.clock.logs)
        for live in list(filter(job.has_fired, self.live.armed)):
            self.live.armed.remove(live)
            self.live.take_effect(live)
        job.note_progress()
        try:
            self._obey(job.record, coordinator)
            self._attend()
        except Stopped:
            # A worker that is lost just now must not keep the cluster from stopping.
            with contextlib.suppress(WorkerFailed):
                self._last_seen = seen_of_running(job)
            raise


def _unmet(report: DrillReport) -> str:
    unmet = [f"{each.name}: {each.got} (wanted {each.wanted})" for each in report.checks() if not each.ok]
    if (failure := report.clean.first_failure()) and report.outcome.result.ok:
        unmet.append(f"the run without faults failed: {failure.message}")
    return "; ".join(unmet)
