"""`fabriclab run`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import click

from fabriclab.cli.render.progress import progress_line
from fabriclab.cli.render.streams import printable, stdout_to_stderr
from fabriclab.cli.render.summary import error_lines, summary_lines
from fabriclab.cli.shared.flags import parse_params, spell_flag, take_run_options, topology_from
from fabriclab.model.job_options import as_job_options
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.results import result
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome


def run_job(
    topology: str,
    changes: list[str],
    faults: list[str],
    params: list[str],
    out: str | None,
    as_json: bool,
    spellings: Mapping[str, str] | None = None,
    **flags: Any,
) -> bool:
    """`spellings` are the flags of the options that this command names in its own way."""

    def spell(key: str) -> str:
        return (spellings or {}).get(key) or spell_flag(key)

    options = take_run_options(flags)
    fabric = topology_from(topology, changes, faults)
    job_set = build_job_set(as_job_options({**flags, "params": parse_params(params)}), fabric, spell)
    run = Run(fabric, job_set, options, spell_flag)
    folder = unused_folder(out, spell_flag)
    with stdout_to_stderr() if as_json else contextlib.nullcontext(), progress_line(run.job_set) as observe:
        outcome = execute_and_keep(run, folder, observe)
    return show_outcome(outcome, run, as_json)


def show_outcome(outcome: Outcome, run: Run, as_json: bool) -> bool:
    for line in (
        *error_lines(outcome.failures, outcome.result.ranks),
        *(f"warning: {each}" for each in outcome.result.warnings),
    ):
        click.echo(printable(line), err=True)
    if as_json:
        click.echo(json.dumps(result.as_json(outcome.result), allow_nan=False))
    else:
        click.echo(printable("\n".join(summary_lines(outcome, run.topology, run.job_set))))
    return outcome.result.ok
