"""`fabriclab.chaos`."""

from __future__ import annotations

import contextlib
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from fabriclab.api.inputs import (
    is_bundled,
    read_changes,
    read_cores,
    read_job_keys,
    read_run_options,
    read_topology,
)
from fabriclab.api.keywords import (
    Assignments,
    LaunchKeywords,
    Number,
    as_list,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import PathName, RaceOptions, ScriptOptions, as_job_options
from fabriclab.model.schedule import Schedule, parse_schedule
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.experiments.chaos.campaign import RECOVERY_PATHS, Campaign, RunReport
from fabriclab.orchestrator.experiments.parallel import run_all
from fabriclab.orchestrator.experiments.repeated_scripts import NOTHING_CHECKED, names_a_script, runs_at_once
from fabriclab.orchestrator.files.writing import require_writable
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.topology.loading.load import Source
from fabriclab.orchestrator.workers.placement import usable_cores

# Shrinking costs many runs, and further failures mostly show the same bugs.
_MAX_SHRUNK = 5
_RUNS = 100
# Each run of a script starts PyTorch twice on every rank.
_RUNS_OF_A_SCRIPT = 10


class ChaosKeywords(LaunchKeywords, RaceOptions, ScriptOptions, total=False):
    program: PathName | None
    collective: str | None
    algo: PathName | None
    params: Assignments | None
    ranks: Number | None
    spares: Number | None
    spare_servers: Number | None


@dataclass(frozen=True)
class ChaosFailure:
    run: int
    type: str
    message: str
    faults: list[dict[str, Any]]
    # The file of the drill that it was shrunk to, or None if it was not shrunk.
    drill: str | None


@dataclass(kw_only=True, repr=False)
class ChaosResult(CommandResult):
    _main_table = "failures"

    ok: bool
    seed: int
    # A campaign judges results, and so always moves real bytes.
    fidelity: str = Fidelity.FULL.value
    # Whether every run was checked for races, and the schedule that all had.
    races: bool
    schedule: str
    wall_s: float
    runs: int
    # The runs that ended with a typed error, which their faults allowed.
    typed_errors: int
    # Only of a script: the runs, and the calls in them, whose results were held to those without faults.
    runs_compared: int | None = None
    calls_compared: int | None = None
    # How many runs took each recovery path.
    paths: dict[str, int]
    failures: list[ChaosFailure]

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        if table == "paths":
            return [{"path": path, "runs": runs} for path, runs in self.paths.items()]
        return super().records(table)


@takes(ChaosKeywords)
def chaos(
    topology: Source,
    *,
    runs: Number | None = None,
    shard: str | tuple[int, int] = "1/1",
    cores: Number | None = None,
    same_results: bool = False,
    out: PathName = "chaos-failures",
    listener: Listener = PYTHON,
    **options: Unpack[ChaosKeywords],
) -> ChaosResult:
    """Runs random jobs under random faults, judges each, and shrinks a failure to a drill in `out`.

    There are 100 `runs` unless that is given, or 10 of a script.
    """
    if runs is None:
        runs = _RUNS_OF_A_SCRIPT if names_a_script(options) else _RUNS
    with option(listener.spell("runs")):
        total = whole_number(runs, 1, 10**9)
    with option(listener.spell("shard")):
        numbers = _shard("/".join(map(str, as_list(shard))), total, listener.spell("runs"))
    processes = max(1, min(len(numbers), read_cores(cores, listener, usual=usable_cores())))
    folder = Path(path_text("out", out))
    with option(listener.spell("out")):
        require_writable(folder / "run")
    campaign = plan_campaign(topology, options, listener, same_results=same_results)
    processes = runs_at_once([campaign.sample] if campaign.sample else [], processes)

    compared: list[int] = []
    typed_errors = 0
    paths = Counter[str]()
    failures: list[ChaosFailure] = []
    started = time.perf_counter()
    with (
        listener.running_programs(),
        contextlib.closing(run_all(campaign.run, numbers, processes)) as reports,
    ):
        for done, report in enumerate(reports, 1):
            paths.update(report.paths)
            if report.calls_compared:
                compared.append(report.calls_compared)
            if report.violation:
                has_a_drill = len(failures) < _MAX_SHRUNK and report.violation.kind != NOTHING_CHECKED
                if has_a_drill and names_a_script(options):
                    listener.on_progress(f"shrinking the failure of run {report.number:,}")
                failures.append(_failure(campaign, report, folder if has_a_drill else None))
            elif not report.succeeded:
                typed_errors += 1
            progress = f"{done:,} of {len(numbers):,} runs, {len(failures)} failed"
            listener.on_progress(progress if done < len(numbers) else "")
    wall = time.perf_counter() - started
    result = ChaosResult(
        ok=not failures,
        seed=campaign.seed,
        races=bool(campaign.job.get("races")),
        schedule=parse_schedule(campaign.job.get("schedule", Schedule.NATURAL)).value,
        wall_s=round(wall, 3),
        runs=len(numbers),
        typed_errors=typed_errors,
        paths={name: paths[name] for name in RECOVERY_PATHS},
        failures=failures,
    )
    if names_a_script(options):
        result.runs_compared = len(compared)
        result.calls_compared = sum(compared)
    result._lines = list(_lines(result, campaign.topology.name, wall, processes)).copy
    return result


def _shard(text: str, runs: int, runs_name: str) -> range:
    """Shard N is shard 0, so counting from 0 or from 1 both cover every run once."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise ConfigError(f"'{text}' is not I/N with I at most N; write it like 2/8")
    index = int(match[1])
    shards = int(match[2])
    if shards > runs:
        raise ConfigError(
            f"{shards} shards are more than the {count(runs, 'run')}; use fewer, or more {runs_name}"
        )
    return range(index % shards, runs, shards)


def plan_campaign(
    topology: Source, options: Mapping[str, Any], listener: Listener, *, same_results: bool = False
) -> Campaign:
    fabric = read_topology(topology, options, listener)
    run_options = read_run_options(options, usual_workers=0)
    job = read_job_keys(options, listener)
    # A failure is kept as a drill, and a drill can name its code only by a path.
    for key in job.keys() & {"program", "algo", "script"}:
        job[key] = path_text(key, job[key])
    if "collective" in job:
        job["collective"] = str(job["collective"])
    settings = {key.lower(): value.data for key, value in read_changes(options, listener)}
    source: str | dict[str, Any] = {key: value for key, value in fabric.written.items() if key != "faults"}
    if is_bundled(topology):
        source = fabric.name
        settings = {key: value for key, value in settings.items() if not key.startswith("faults")}
    campaign = Campaign(
        topology=fabric,
        source=source,
        settings=settings,
        seed=0,
        options=replace(run_options, seed=None),
        job=job,
        same_results=bool(same_results),
    )
    # One run made ready shows any bad flag before the first is launched.
    is_users = "program" in job or names_a_script(job)
    sample = job if is_users else {**job, "collective": campaign.collectives[0].name, "size": 0}
    job_set = build_job_set(as_job_options(sample), fabric, listener.spell)
    campaign.sample = Run(fabric, job_set, run_options, listener.spell)
    campaign.seed = campaign.sample.seed
    if isinstance(script := job_set.lone_program, ScriptProgram):
        if "args" in job:
            # Python may have given paths or numbers, which a drill holds as words.
            job["args"] = script.args
        if not script.host_clock:
            # The runs are held to each other, and a script may seed its data from the date.
            job["start_date"] = script.options()["start_date"]
    return campaign


def _failure(campaign: Campaign, report: RunReport, out: Path | None) -> ChaosFailure:
    """It is shrunk only if there is a folder for its drill."""
    if out:
        report = campaign.shrunk(report)
    assert report.violation
    return ChaosFailure(
        run=report.number,
        type=report.violation.kind,
        message=report.violation.message,
        faults=as_json(report.scenario["faults"]),
        drill=str(campaign.save(report, out)) if out else None,
    )


def _lines(result: ChaosResult, topology: str, wall: float, processes: int) -> Iterator[str]:
    failed = len(result.failures)
    runs = f"{count(result.runs, 'run')} on {topology}, seed {result.seed}"
    if result.schedule == Schedule.HOSTILE:
        runs += ", with the hostile schedule"
    if result.races:
        runs += ", checked for races"
    yield row("FAILED", f"{failed:,} of {runs}") if failed else row("ok", runs)
    right = result.runs - result.typed_errors - failed
    loud = f"{result.typed_errors:,} with a typed error, after a death or a lasting cut"
    yield row("ends", f"{right:,} right; {loud}")
    if result.runs_compared:
        calls = count(result.calls_compared or 0, "call")
        yield row("results", f"{calls} in {count(result.runs_compared, 'run')} held to those without faults")
    elif result.runs_compared == 0:
        yield row("results", "none compared, since no run with faults ended well at its first attempt")
    rate = result.runs / wall
    pace = f"{rate:.1f} runs a second" if rate >= 1 else f"{1 / rate:.1f} s a run"
    yield row("time", f"{wall:.1f} s wall, {pace}, on {count(processes, 'core')}")
    for index, (path, taken) in enumerate(result.paths.items()):
        yield row("" if index else "recovery", f"{path:<25}{count(taken, 'run'):>9}")
    for failure in result.failures[:_MAX_SHRUNK]:
        command = shlex.join(["fabriclab", "drill", str(failure.drill)])
        yield row(f"run {failure.run}", f"{failure.type}: {failure.message}")
        if failure.drill:
            yield row("", f"shrunk to {count(len(failure.faults), 'fault')}: {command}")
    if failed > _MAX_SHRUNK:
        yield row("...", f"{failed - _MAX_SHRUNK:,} more, not shrunk; --json has them all")
