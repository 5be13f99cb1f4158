"""`fabriclab.races`."""

from __future__ import annotations

import contextlib
import copy
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from fabriclab.api.inputs import read_cores, read_job_keys, read_run_options, read_topology
from fabriclab.api.keywords import LaunchKeywords, Number, as_list, path_text, takes
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.junit import JunitCase, require_room_for_junit, write_junit
from fabriclab.api.render.text import row
from fabriclab.api.repeating import repeating_command
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import Aborted, ConfigError, DataRace
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.model.job_options import (
    BuiltInOptions,
    CommonOptions,
    FileOptions,
    PathName,
    ScriptOptions,
    as_job_options,
    is_msccl_file,
)
from fabriclab.model.schedule import Schedule
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.orchestrator.experiments.chaos.trial import execute_guarded
from fabriclab.orchestrator.experiments.parallel import run_all
from fabriclab.orchestrator.experiments.race_jobs import jobs_to_try
from fabriclab.orchestrator.experiments.repeated_scripts import (
    NOTHING_CHECKED,
    names_a_script,
    runs_at_once,
    why_nothing_was_checked,
)
from fabriclab.orchestrator.jobs.build import build_job_set, count_ranks
from fabriclab.orchestrator.jobs.descriptions import describe_run
from fabriclab.orchestrator.jobs.msccl import options_settled_by
from fabriclab.orchestrator.jobs.script_runs import as_second_run
from fabriclab.orchestrator.results.races import headline, race_lines
from fabriclab.orchestrator.results.result import RaceRecord, of_job
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.loading.load import Source
from fabriclab.orchestrator.workers.placement import usable_cores

# One of these has to say what is to be checked.
_SUBJECTS = ("program", "script", "module", "algo", "job", "collective", "workload", "flows", "trace")
_MAX_SEEDS = 10**6
_SHOWN = 5
_SEEDS = 20
# A run of a script takes seconds, and its verdict depends on the seed only where its path does.
_SEEDS_OF_A_SCRIPT = 3


class RacesKeywords(LaunchKeywords, BuiltInOptions, FileOptions, ScriptOptions, CommonOptions, total=False):
    schedule: str | None


@dataclass(frozen=True)
class SeedFailure:
    """A run that failed in another way than by a race, or as well as by one."""

    seed: int
    work: str
    type: str
    message: str
    command: str


@dataclass(kw_only=True, repr=False)
class RacesResult(CommandResult):
    _main_table = "races"

    ok: bool
    # The first of them.
    seed: int
    seeds: int
    schedule: str
    wall_s: float
    # Each job in words. Every one is run with every seed.
    work: list[str]
    runs: int
    # The remote accesses to windows, and the calls of scripts, that the checker has judged, in all runs.
    accesses: int
    # Each pair of lines comes once, with the first seed that showed it.
    races: list[RaceRecord]
    failures: list[SeedFailure]
    warnings: list[str]


@dataclass(frozen=True)
class _Job:
    run: Run
    # With these and a seed, `fabriclab run` repeats it.
    options: dict[str, Any]

    @property
    def work(self) -> str:
        return describe_run(self.run.job_set, self.run.topology)


@dataclass(frozen=True)
class _Verdict:
    """What is kept of one run."""

    races: list[RaceRecord]
    failure: SeedFailure | None
    warnings: list[str]
    accesses: int
    wall_s: float


@takes(RacesKeywords)
def races(
    topology: Source,
    program: Any = None,
    *,
    seeds: Number | None = None,
    cores: Number | None = None,
    junit: PathName | None = None,
    listener: Listener = PYTHON,
    **options: Unpack[RacesKeywords],
) -> RacesResult:
    """Runs the race checker and the hostile schedule over seeds. A race gives a result that is not `ok`.

    There are 20 `seeds` unless that is given, or 3 for a script.
    """
    jobs = _plan(topology, {"program": program, **options}, listener)
    first_seed = jobs[0].run.seed
    if seeds is None:
        seeds = _SEEDS_OF_A_SCRIPT if jobs[0].run.job_set.runs_scripts else _SEEDS
    with option(listener.spell("seeds")):
        seed_count = whole_number(seeds, 1, min(_MAX_SEEDS, 2**64 - first_seed))
    cases = [(job, first_seed + offset) for offset in range(seed_count) for job in jobs]
    processes = min(len(cases), read_cores(cores, listener, usual=usable_cores()))
    processes = runs_at_once((job.run for job in jobs), processes)
    junit_file = None if junit is None else Path(path_text("junit", junit))
    if junit_file is not None:
        with option(listener.spell("junit")):
            require_room_for_junit(junit_file, run_folder=None, example="races.xml")

    def try_case(number: int) -> _Verdict:
        return _try(topology, *cases[number])

    verdicts: list[_Verdict] = []
    started = time.perf_counter()
    try:
        with (
            listener.running_programs(),
            contextlib.closing(run_all(try_case, range(len(cases)), processes)) as tried,
        ):
            for verdict in tried:
                verdicts.append(verdict)
                is_last = len(verdicts) == len(cases)
                listener.on_progress("" if is_last else f"{len(verdicts):,} of {len(cases):,} runs")
    finally:
        # Whatever stopped the search, no earlier report may pass for this one.
        if junit_file is not None:
            names = [f"{job.work}, seed {seed}" for job, seed in cases]
            write_junit(junit_file, "races", list(map(_as_case, names, verdicts)), names[len(verdicts) :])
    found = _once_each(race for verdict in verdicts for race in verdict.races)
    failures = [verdict.failure for verdict in verdicts if verdict.failure]
    result = RacesResult(
        ok=not found and not failures,
        seed=first_seed,
        seeds=seed_count,
        schedule=jobs[0].run.job_set.schedule.value,
        wall_s=round(time.perf_counter() - started, 3),
        work=[job.work for job in jobs],
        runs=len(cases),
        accesses=sum(verdict.accesses for verdict in verdicts),
        races=found,
        failures=failures,
        warnings=_distinct(warning for verdict in verdicts for warning in verdict.warnings),
    )
    for warning in result.warnings[:_SHOWN]:
        listener.on_warning(warning)
    result._lines = list(_lines(result, processes, options)).copy
    return result


def _plan(topology: Source, options: Mapping[str, Any], listener: Listener) -> list[_Job]:
    spell = listener.spell
    # The faults are read here, and again for the command that repeats a run.
    options = {**options, "faults": as_list(options.get("faults"))}
    fabric = read_topology(topology, options, listener)
    asked = read_job_keys(options, listener)
    if not any(key in asked for key in _SUBJECTS):
        subjects = f"{spell('program')}, {spell('script')}, or a file as {spell('algo')}"
        raise ConfigError(f"there is nothing to check; give {subjects}")
    ranks = asked.get("ranks", options_settled_by(asked.get("algo"), asked).get("ranks"))
    run_options = read_run_options(options, usual_workers=0)
    jobs = []
    for keys in jobs_to_try(asked, count_ranks(ranks, fabric, spell)):
        keys["races"] = True
        keys.setdefault("schedule", Schedule.HOSTILE.value)
        job_set = as_second_run(build_job_set(as_job_options(keys), fabric, spell), time.time_ns())
        built_in = job_set.lone_program
        if isinstance(built_in, CollectiveProgram) and built_in.kind.moves_data and not built_in.size:
            raise ConfigError(f"{spell('size')}: with 0 bytes there is nothing to check; leave it out")
        fabric_keys = {key: options.get(key) for key in ("set", "faults", "time_limit")}
        # The parameters are repeated as they were typed.
        repeated = {**keys, "params": options.get("params"), **fabric_keys}
        jobs.append(_Job(Run(fabric, job_set, run_options, spell), repeated))
    return jobs


def _try(topology: Source, job: _Job, seed: int) -> _Verdict:
    run = copy.copy(job.run)
    run.seed = seed
    run.command = command = repeating_command(topology, job.options, seed)
    outcome = execute_guarded(run, ticks=[])
    result = outcome.result
    failure = None
    if trouble := _trouble_in(run, outcome):
        kind, message = trouble
        failure = SeedFailure(seed=seed, work=job.work, type=kind, message=message, command=command)
    return _Verdict(
        races=result.races or [],
        failure=failure,
        warnings=result.warnings,
        accesses=outcome.remote_accesses,
        wall_s=result.wall_s,
    )


def _trouble_in(run: Run, outcome: Outcome) -> tuple[str, str] | None:
    """The type and the message of what went wrong apart from races."""
    result = outcome.result
    others = [(place, each) for place, each in outcome.failures.items() if not each.is_a(DataRace)]
    if others:
        place, failure = min(others, key=lambda pair: (pair[1].is_a(Aborted), pair[0]))
        rank = result.ranks[place]
        return failure.kind, f"rank {rank.rank}{of_job(rank)}: {failure.message}"
    if result.races:
        return None
    if reason := why_nothing_was_checked(run, outcome):
        return NOTHING_CHECKED, reason
    if not result.counters.frame_hops:
        return NOTHING_CHECKED, "no rank reached another, so there was no order to check"
    if unchecked := [job.name for job in result.jobs if job.ok is None]:
        return NOTHING_CHECKED, f"'{unchecked[0]}' was stopped before it had ended a step"
    return None


def _once_each(found: Iterable[RaceRecord]) -> list[RaceRecord]:
    by_lines: dict[frozenset[tuple[str, int]], RaceRecord] = {}
    for race in found:
        by_lines.setdefault(frozenset((each.file, each.line) for each in (race.first, race.second)), race)
    return list(by_lines.values())


def _distinct(warnings: Iterable[str]) -> list[str]:
    """Seeds word one warning with different ranks and times."""
    by_gist: dict[str, str] = {}
    for warning in warnings:
        by_gist.setdefault(re.sub(r"\brank \d+|[\d.,]+ [mnup]?s\b", "", warning), warning)
    return list(by_gist.values())


def _as_case(name: str, verdict: _Verdict) -> JunitCase:
    misses = [f"{DataRace.__name__}: {headline(race)}" for race in verdict.races]
    output = [*race_lines(verdict.races), *(f"warning: {each}" for each in verdict.warnings)]
    if failure := verdict.failure:
        misses.append(f"{failure.type}: {failure.message}")
        output.append(failure.command)
    return JunitCase(name=name, seconds=verdict.wall_s, misses=misses, output=output)


def _lines(result: RacesResult, processes: int, options: Mapping[str, Any]) -> Iterator[str]:
    found = count(len(result.races), "race") if result.races else "no race"
    runs = count(result.runs, "run")
    if result.ok:
        yield row("ok", f"{found} in {runs}, and none failed")
    elif result.races or any(each.type != NOTHING_CHECKED for each in result.failures):
        failed = f", of which {len(result.failures):,} ended in an error" if result.failures else ""
        yield row("FAILED", f"{found} in {runs}{failed}")
    else:
        yield row("FAILED", f"nothing was checked in {len(result.failures):,} of {runs}")
    for index, work in enumerate(result.work):
        yield row("" if index else "ran", work)
    last_seed = result.seed + result.seeds - 1
    seeds = f"{result.seed} to {last_seed}" if result.seeds > 1 else str(result.seed)
    yield row("seeds", f"{seeds}, with the {result.schedule} schedule")
    accesses = count(result.accesses, "remote access", "remote accesses")
    if names_a_script(options):
        yield row("tensors", f"{count(result.accesses, 'call')} checked, counted on each rank")
    elif is_msccl_file(options.get("algo")):
        yield row("steps", "all that share a chunk were checked")
    else:
        yield row("windows", f"{accesses} checked" if result.accesses else "no remote access was made to any")
    yield row("time", f"{result.wall_s:.1f} s wall, on {count(processes, 'core')}")
    if result.races:
        yield ""
        yield from race_lines(result.races)
    yield from _failure_lines(result.failures)


def _failure_lines(failures: Sequence[SeedFailure]) -> Iterator[str]:
    """The first of each type in each job stands for the others."""
    alike: dict[tuple[str, str], list[SeedFailure]] = {}
    for failure in failures:
        alike.setdefault((failure.work, failure.type), []).append(failure)
    for first, *others in list(alike.values())[:_SHOWN]:
        yield ""
        more = f" and {count(len(others), 'more seed')}" if others else ""
        yield f"{first.type} with seed {first.seed}{more}: {first.message}"
        yield f"  repeat  {first.command}"
    if len(alike) > _SHOWN:
        yield f"{count(len(alike) - _SHOWN, 'more kind')} of failure; --json has them all"
