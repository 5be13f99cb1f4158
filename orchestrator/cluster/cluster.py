"""The cluster's main thread: it runs jobs, lets live faults in, and keeps the workers as those leave them."""

from __future__ import annotations

import contextlib
import math
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from fabriclab.core.counters import Counters, total
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.crew import Crew
from fabriclab.orchestrator.cluster.jobs import CANCELLED, DONE, FAILED, JobBook, JobRecord
from fabriclab.orchestrator.cluster.journal import Journal
from fabriclab.orchestrator.cluster.live import LiveFault, LiveFaults, read_live
from fabriclab.orchestrator.cluster.running import RunningJob
from fabriclab.orchestrator.drill.checks import DrillReport
from fabriclab.orchestrator.drill.load import Drill
from fabriclab.orchestrator.drill.schema import Expect
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.run.conductor import Conductor
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.load import Topology


class Stopped(BaseException):
    """Unwinds whatever the main thread is doing, once `down` has been asked for."""


class Cluster:
    def __init__(self, topology: Topology, crew: Crew, journal: Journal) -> None:
        self.topology, self.crew, self.journal = topology, crew, journal
        self.jobs, self.live = JobBook(), LiveFaults(topology)
        self.is_up = self.should_stop = False
        self.running: RunningJob | None = None
        # Of the jobs that have ended.
        self.counters = Counters()
        # Recent pairs of wall and virtual time.
        self.pace: deque[tuple[float, int]] = deque(maxlen=8)
        self._errands: deque[tuple[Callable[[], str], Future[str]]] = deque()
        self._bell, self._bell_pull = socket.socketpair()

    def ring(self) -> None:
        """From any thread: there is something to do."""
        with contextlib.suppress(BlockingIOError):
            self._bell_pull.send(b"!", socket.MSG_DONTWAIT)

    def errand(self, action: Callable[[], str]) -> Future[str]:
        """From any thread: has `action` done when all workers next stand at the same time."""
        self._errands.append((action, done := Future[str]()))
        self.ring()
        return done

    def serve(self, join_seconds: float, on_up: Callable[[], None]) -> None:
        with contextlib.suppress(Stopped):
            self.crew.assemble(self._bell.fileno(), join_seconds, self._check_stop)
            self.is_up = True
            self.journal.write("up", f"{self.topology.name}, with {len(self.crew.names)} workers")
            on_up()
            while True:
                self._attend()
                self.crew.leave_dead(self.live.killed())
                if self.crew.has_news:
                    continue
                if record := self.jobs.start_next():
                    self._run(record)
                else:
                    wait = self.live.next_end - time.monotonic()
                    self.crew.rest(self._bell.fileno(), None if wait == math.inf else max(wait, 0.001))
                    self._check_stop()

    def _check_stop(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096, socket.MSG_DONTWAIT)
        if self.should_stop:
            raise Stopped

    def _attend(self) -> None:
        if self.should_stop:
            raise Stopped
        if self.crew.has_news:
            self._hear_of_workers()
        while self._errands:
            action, done = self._errands.popleft()
            try:
                done.set_result(action())
            except ConfigError as error:
                done.set_exception(error)
        for live in self.live.in_force + self.live.armed:
            if time.monotonic() >= live.ends_at:
                self._end(live)

    def _hear_of_workers(self) -> None:
        lost, back = self.crew.take_news()
        for devices, how in lost:
            # A running job has seen that death for itself.
            self.live.take_effect(self._live({"kill": devices}))
            if not self.running:
                self.journal.write("fault", how)
        for devices in back:
            restart = self._live({"restart": devices})
            # An xPU waits for its NIC's container, and a NIC for its xPU's.
            if self.crew.has_workers_for(restart.fault.devices):
                self.inject(restart)

    def _live(self, written: dict[str, object]) -> LiveFault:
        return read_live(Document.of(written, "fault"), self.topology, None)

    def inject(self, live: LiveFault) -> str:
        if live.fault.kind == "restart":
            self.crew.require_workers_for(live.fault.devices)
        elif live.fault.kind != "up":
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
        if live.fault.kind in ("kill", "restart"):
            self.crew.leave_dead(self.live.killed() | set(live.fault.devices))
        if not live.lasts:
            entry = live.fault.entry
            self.journal.now += (entry.duration or 0) + (entry.every or 0) * ((entry.times or 1) - 1)
        self.crew.leave_dead(self.live.killed())
        return words

    def clear_faults(self) -> str:
        faults = self.live.in_force + self.live.armed
        ended = [live for live in faults if self.crew.has_workers_for(live.fault.devices)]
        for live in ended:
            self._end(live)
        return f"ended {len(ended)} of {len(faults)} live faults"

    def _end(self, live: LiveFault) -> None:
        self.live.remove(live)
        if self.running:
            self.running.end(live)
        self.journal.write("cleared", str(live.fault))

    def _say(self, event: str, what: str, at: int | None = None) -> str:
        self.journal.write(event, what, at)
        return f"{event} {what}"

    def _run(self, record: JobRecord) -> None:
        journal, view = self.journal, record.view
        record.start, journal.job = journal.now, view.number
        journal.write("started", record.what)
        try:
            ok = self._run_and_judge(record)
        except Exception as error:
            # One job's trouble, even a bug of ours, does not take the cluster with it.
            view.error_type, ok = type(error).__name__, False
            view.error = str(error) if isinstance(error, FabricError) else traceback.format_exc()
            self.crew.start_over()
        state = CANCELLED if record.should_stop else DONE if ok else FAILED
        journal.write(state, f"{view.error_type}: {view.error}" if view.error else f"digest {view.digest}")
        for live in self.live.armed:
            journal.write("warning", f"the fault '{live.fault}' never fired")
        self.live.armed = []
        for live in self.live.in_force:
            live.number = None
        self.running, record.end, journal.job = None, journal.now, None
        self.pace.clear()
        self.jobs.close(record, state)

    def _run_and_judge(self, record: JobRecord) -> bool:
        job, view = RunningJob(record, self.live, self.topology.name, self.crew.processes), record.view
        outcome = self._conduct(job.run, lambda conductor: self._on_round(job, conductor), record)
        self.running, self.journal.now = None, (record.start or 0) + round(outcome.result.time_us * US)
        view.digest, view.outcome = outcome.result.digest, packing.pack(outcome)
        if failure := outcome.first_failure():
            view.error_type, view.error = failure.kind, failure.message
        if record.submitted.drill is None or record.should_stop:
            return outcome.result.ok
        drill = Drill(record.submitted.drill[0], job.run, Expect.model_validate(record.submitted.drill[1]))
        clean = drill.without_faults()
        clean.processes = self.crew.processes
        self.crew.leave_dead(set())
        # While a worker's container is away, the job cannot be run without faults here.
        if not self.crew.has_workers_for(range(self.topology.wiring.devices)):
            clean.processes = 0
        report = DrillReport(
            drill, outcome, self._conduct(clean, lambda conductor: self._obey(record, conductor), None)
        )
        view.without_faults = packing.pack(report.clean)
        return report.ok

    def _conduct(self, run: Run, on_round: Callable[[Conductor], None], record: JobRecord | None) -> Outcome:
        deaths = record.submitted.deaths if record else ()
        with self.crew.pool_for(run.processes) as pool:
            outcome = run.conduct(pool, on_round, keep_logs=record is not None, deaths=deaths, standing=True)
        self.counters = total([self.counters, *(each.counters for each in outcome.devices)])
        if outcome.result.digest is None:
            self.crew.start_over()
        return outcome

    def _obey(self, record: JobRecord, conductor: Conductor) -> None:
        conductor.cancelled = record.should_stop
        if self.should_stop:
            raise Stopped

    def _on_round(self, job: RunningJob, conductor: Conductor) -> None:
        job.conductor, self.running = conductor, job
        fabric, start = conductor.fabric, job.record.start or 0
        self.journal.now = start + fabric.agenda.now
        if not self.pace or time.monotonic() - self.pace[-1][0] > 0.25:
            self.pace.append((time.monotonic(), self.journal.now))
        for event in fabric.agenda.timeline[job.events_told :]:
            self.journal.write(event.kind, event.what, start + event.time)
        for at, who, event_, fields in fabric.clock.logs[job.lines_told :]:
            if event_ == "printed":
                self.journal.write(event_, f"{who}: {fields['text']}", start + at)
        job.events_told, job.lines_told = len(fabric.agenda.timeline), len(fabric.clock.logs)
        for live in list(filter(job.has_fired, self.live.armed)):
            self.live.armed.remove(live)
            self.live.take_effect(live)
        job.note_progress()
        self._obey(job.record, conductor)
        self._attend()
