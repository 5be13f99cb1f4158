"""`fabriclab chaos`."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.render.progress import show_progress
from fabriclab.cli.render.streams import printable, row, stdout_to_stderr
from fabriclab.cli.shared.flags import (
    assignments,
    given_job_keys,
    parse_cores,
    spell_flag,
    take_run_options,
    topology_from,
)
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.model.job_options import as_job_options
from fabriclab.orchestrator.experiments.chaos.campaign import RECOVERY_PATHS, Campaign, RunReport
from fabriclab.orchestrator.experiments.parallel import run_all
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.writing import require_writable
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.results.result import as_json as plain
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.workers.placement import usable_cores

# Shrinking costs many runs, and further failures mostly show the same bugs.
_MAX_SHRUNK = 5


@dataclass
class _Tally:
    runs: int = 0
    typed_errors: int = 0
    paths: Counter[str] = field(default_factory=Counter)
    failures: list[dict[str, Any]] = field(default_factory=list)


def run_chaos(runs: str, shard: str, cores: str | None, out: str, as_json: bool, **flags: Any) -> bool:
    with option("--runs"):
        total = whole_number(runs, 1, 10**9)
    with option("--shard"):
        numbers = _shard(shard, total)
    processes = max(1, min(len(numbers), parse_cores(cores, usual=usable_cores())))
    with option("--out"):
        require_writable(Path(out, "run"))
    campaign = _campaign(**flags)
    tally = _Tally()
    started = time.perf_counter()
    with stdout_to_stderr(), contextlib.closing(run_all(campaign.run, numbers, processes)) as reports:
        for report in reports:
            tally.runs += 1
            tally.typed_errors += not (report.succeeded or report.broken)
            tally.paths.update(report.paths)
            if report.broken:
                tally.failures.append(
                    _failure(campaign, report, Path(out) if len(tally.failures) < _MAX_SHRUNK else None)
                )
            progress = f"{tally.runs:,} of {len(numbers):,} runs, {len(tally.failures)} failed"
            show_progress(progress if tally.runs < len(numbers) else "")
    wall = time.perf_counter() - started
    if as_json:
        about = {"version": 1, "ok": not tally.failures, "seed": campaign.seed, "wall_s": round(wall, 3)}
        paths = {name: tally.paths[name] for name in RECOVERY_PATHS}
        click.echo(json.dumps(about | vars(tally) | {"paths": paths}, allow_nan=False))
    else:
        click.echo(printable("\n".join(_lines(campaign, tally, wall, processes))))
    return not tally.failures


def _shard(text: str, runs: int) -> range:
    """Shard N is shard 0, so counting from 0 or from 1 both cover every run once."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise ConfigError(f"'{text}' is not I/N with I at most N; write it like 2/8")
    if int(match[2]) > runs:
        raise ConfigError(
            f"{match[2]} shards are more than the {count(runs, 'run')}; use fewer, or more --runs"
        )
    return range(int(match[1]) % int(match[2]), runs, int(match[2]))


def _campaign(
    topology: str, changes: list[str], faults: list[str], params: list[str], same_results: bool, **flags: Any
) -> Campaign:
    options = take_run_options(flags)
    fabric = topology_from(topology, changes, faults)
    options.workers = options.workers or 0
    job = given_job_keys(flags, params)
    settings = {key.lower(): value.data for key, value in assignments("--set", changes)}
    source: str | dict[str, Any] = {key: value for key, value in fabric.written.items() if key != "faults"}
    if catalog.find_topology(topology) in catalog.topologies().values():
        source = fabric.name
        settings = {key: value for key, value in settings.items() if not key.startswith("faults")}
    campaign = Campaign(fabric, source, settings, 0, replace(options, seed=None), job, same_results)
    # One run made ready shows any bad flag before the first is launched.
    sample = job if "program" in job else {**job, "collective": campaign.collectives[0].name, "size": 0}
    campaign.seed = Run(
        fabric, build_job_set(as_job_options(sample), fabric, spell_flag), options, spell_flag
    ).seed
    return campaign


def _failure(campaign: Campaign, report: RunReport, out: Path | None) -> dict[str, Any]:
    report = campaign.shrunk(report) if out else report
    assert report.broken
    return {
        "run": report.number,
        "type": report.broken.kind,
        "message": report.broken.message,
        "faults": plain(report.scenario["faults"]),
        "drill": str(campaign.save(report, out)) if out else None,
    }


def _lines(campaign: Campaign, tally: _Tally, wall: float, processes: int) -> Iterator[str]:
    runs = f"{count(tally.runs, 'run')} on {campaign.topology.name}, seed {campaign.seed}"
    yield row("FAILED", f"{len(tally.failures):,} of {runs}") if tally.failures else row("ok", runs)
    right = tally.runs - tally.typed_errors - len(tally.failures)
    yield row(
        "ends", f"{right:,} right; {tally.typed_errors:,} with a typed error, after a death or a lasting cut"
    )
    yield row(
        "time", f"{wall:.1f} s wall, {tally.runs / wall:.1f} runs a second, on {count(processes, 'core')}"
    )
    for index, name in enumerate(RECOVERY_PATHS):
        yield row("" if index else "recovery", f"{name:<22}{count(tally.paths[name], 'run'):>12}")
    for failure in tally.failures[:_MAX_SHRUNK]:
        command = shlex.join(["fabriclab", "drill", failure["drill"]])
        yield row(f"run {failure['run']}", f"{failure['type']}: {failure['message']}")
        yield row(
            "",
            f"shrunk to {count(len(failure['faults']), 'fault')}: {command}",
        )
    if len(tally.failures) > _MAX_SHRUNK:
        yield row("...", f"{len(tally.failures) - _MAX_SHRUNK:,} more, not shrunk; --json has them all")
