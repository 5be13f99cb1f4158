"""The runs behind each row: one for each seed, and as many again without the faults."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fabriclab.core.errors import FabricError
from fabriclab.orchestrator.experiments.parallel import run_all
from fabriclab.orchestrator.experiments.repeated_scripts import (
    NOTHING_CHECKED,
    runs_at_once,
    why_nothing_was_checked,
)
from fabriclab.orchestrator.jobs.script_runs import as_second_run
from fabriclab.orchestrator.results.result import JobRecord, LlmRecord
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.progress import Progress
from fabriclab.orchestrator.topology.loading.load import without_faults


@dataclass(frozen=True)
class RowPlan:
    """One row, with all its input checked."""

    topology: str
    sweep: dict[str, str]
    run: Run
    # What became of the software costs that its topology had, in words for the title.
    software_note: str = ""

    @property
    def label(self) -> str:
        return label_of(self.topology, self.sweep)


@dataclass(frozen=True)
class SkippedRow:
    """One whose job cannot be split over its ranks, as happens in a sweep of layouts."""

    topology: str
    sweep: dict[str, str]
    reason: str


def label_of(topology: str, sweep: dict[str, str]) -> str:
    return " ".join([topology, *(f"{key}={value}" for key, value in sweep.items())])


class RunError(NamedTuple):
    type: str
    message: str


class Congestion(NamedTuple):
    """What one run's switches did, on both networks together."""

    pauses: int
    marks: int
    drops: int
    trims: int
    peak_queue_bytes: int


@dataclass
class RowRun:
    """What a row needs of one run. Tensors and tracebacks stay in the process that made them."""

    seed: int
    error: RunError | None = None
    digest: str | None = None
    time_us: float = 0
    steps_us: list[float] = field(default_factory=list)
    algorithms: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    met_a_fault: bool = False
    # None if the run broke off without a result, or had no frames.
    congestion: Congestion | None = None
    llm: LlmRecord | None = None
    # Only of a script that is the whole job.
    script: JobRecord | None = None


class _PlannedRun(NamedTuple):
    case: RowPlan
    seed: int
    keeps_faults: bool


class RowRunner:
    def __init__(self, cases: list[RowPlan], seeds: range, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called often while runs go on, and only in this process."""
        self._on_progress = on_progress
        self._own_process = os.getpid()
        self._started = time.time_ns()
        self._cases = cases
        self._seeds = len(seeds)
        self._planned: list[_PlannedRun] = []
        for case in cases:
            self._planned += [_PlannedRun(case, seed, keeps_faults=True) for seed in seeds]
            if case.run.topology.faults:
                self._planned += [_PlannedRun(case, seed, keeps_faults=False) for seed in seeds]
        # How many percent of each run are done. Forked processes share this memory.
        self._percents = mmap.mmap(-1, len(self._planned))

    @property
    def share_done(self) -> float:
        return sum(self._percents[:]) / (100 * len(self._planned))

    def by_case(self, cores: int) -> Generator[tuple[RowPlan, list[RowRun], list[RowRun]]]:
        """Each case in turn, with its trials and those without faults."""
        count = len(self._planned)
        cores = runs_at_once((case.run for case in self._cases), cores)
        with contextlib.closing(
            run_all(self._run, range(count), min(cores, count), self._on_progress)
        ) as reports:
            # A case is given as soon as its own runs are in, so that stopping the next one does not lose it.
            for case in self._cases:
                trials = list(itertools.islice(reports, self._seeds))
                clean = list(itertools.islice(reports, self._seeds if case.run.topology.faults else 0))
                yield case, trials, clean

    def _run(self, number: int) -> RowRun:
        planned = self._planned[number]
        seed = planned.seed
        checked = planned.case.run
        topology = checked.topology if planned.keeps_faults else without_faults(checked.topology)

        def observe(_: int, progress: Progress) -> None:
            self._percents[number] = int(100 * progress.share)
            if os.getpid() == self._own_process:
                self._on_progress()

        try:
            options = replace(checked.options, seed=seed, is_deadline=True)
            # A script that resumed from another row's checkpoint would do less work.
            job_set = as_second_run(checked.job_set, self._started)
            outcome = Run(topology, job_set, options, str).execute(observe)
        except FabricError as error:
            return RowRun(seed, RunError(type(error).__name__, str(error)))
        finally:
            self._percents[number] = 100
        result = outcome.result
        failure = outcome.first_failure()
        run_error = RunError(failure.kind, failure.message) if failure else None
        job = checked.job_set.lone_job
        is_script = job is not None and job.runs_script
        if is_script and (reason := why_nothing_was_checked(checked, outcome)):
            run_error = RunError(NOTHING_CHECKED, reason)
        return RowRun(
            seed=seed,
            error=run_error,
            digest=result.digest,
            time_us=result.time_us,
            steps_us=result.steps_us,
            algorithms=sorted({each for used in result.algorithms.values() for each in used}),
            warnings=result.warnings,
            met_a_fault=any(fault.fired_us is not None for fault in result.faults),
            congestion=_congestion(outcome) if checked.fidelity.has_frames else None,
            llm=result.jobs[0].get("llm") if job else None,
            script=result.jobs[0] if is_script else None,
        )


def _congestion(outcome: Outcome) -> Congestion:
    counters = outcome.result.counters
    queues = (port.peak_queue for device in outcome.devices for port in device.reading.ports)
    return Congestion(
        pauses=counters.pauses,
        marks=counters.marked,
        drops=counters.congestion_drops,
        trims=counters.trimmed,
        peak_queue_bytes=max(queues, default=0),
    )
