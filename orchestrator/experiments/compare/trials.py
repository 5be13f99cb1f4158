"""The runs behind each row: one for each seed, and as many again without the faults."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator
from dataclasses import dataclass, field, replace

from fabriclab.core.errors import FabricError
from fabriclab.orchestrator.experiments.parallel import run_all
from fabriclab.orchestrator.run.launch import Run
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


def label_of(topology: str, sweep: dict[str, str]) -> str:
    return " ".join([topology, *(f"{key}={value}" for key, value in sweep.items())])


@dataclass
class RowRun:
    """What a row needs of one run. Tensors and tracebacks stay in the process that made them."""

    seed: int
    # The type and the message.
    error: tuple[str, str] | None = None
    digest: str | None = None
    time_us: float = 0
    steps_us: list[float] = field(default_factory=list)
    algorithms: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    met_a_fault: bool = False


class RowRunner:
    def __init__(self, cases: list[RowPlan], seeds: range) -> None:
        self._cases = cases
        self._seeds = len(seeds)
        self._wanted = [
            (number, seed, is_clean)
            for number, case in enumerate(cases)
            for is_clean in ((False, True) if case.run.topology.faults else (False,))
            for seed in seeds
        ]

    def by_case(self, cores: int) -> Generator[tuple[RowPlan, list[RowRun], list[RowRun]]]:
        """Each case in turn, with its trials and those without faults."""
        count = len(self._wanted)
        with contextlib.closing(run_all(self._run, range(count), min(cores, count))) as reports:
            # A case is given as soon as its own runs are in, so that stopping the next one does not lose it.
            for case in self._cases:
                trials = list(itertools.islice(reports, self._seeds))
                clean = list(itertools.islice(reports, self._seeds if case.run.topology.faults else 0))
                yield case, trials, clean

    def _run(self, number: int) -> RowRun:
        case, seed, is_clean = self._wanted[number]
        checked = self._cases[case].run
        topology = without_faults(checked.topology) if is_clean else checked.topology
        try:
            outcome = Run(topology, checked.job_set, replace(checked.options, seed=seed), str).execute()
        except FabricError as error:
            return RowRun(seed, (type(error).__name__, str(error)))
        result = outcome.result
        failure = outcome.first_failure()
        return RowRun(
            seed,
            (failure.kind, failure.message) if failure else None,
            result.digest,
            result.time_us,
            result.steps_us,
            sorted({each for used in result.algorithms.values() for each in used}),
            result.warnings,
            any(fault.fired_us is not None for fault in result.faults),
        )
