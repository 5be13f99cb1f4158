"""`fabriclab replay`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.flags import spell_flag
from fabriclab.cli.progress import progress_line
from fabriclab.cli.streams import printable, row, stdout_to_stderr
from fabriclab.cli.summary import error_lines, summary_lines
from fabriclab.orchestrator.records.folder import load_run
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.run import result
from fabriclab.orchestrator.run.launch import AUTO, RunOptions
from fabriclab.runtime.joining import own_version


def replay_run(folder: str, workers: str | None, as_json: bool, **flags: Any) -> bool:
    recording = load_run(Path(folder), RunOptions(workers=workers or AUTO, **flags), spell_flag)
    run = recording.run
    with stdout_to_stderr(), progress_line(run.job) as observe:
        outcome = execute_and_keep(run, None, observe, recording.deaths)
    matches = recording.digest is not None and outcome.result.digest == recording.digest
    for line in error_lines(outcome.failures, outcome.result.ranks):
        click.echo(printable(line), err=True)
    if as_json:
        verdict = {"matches": matches, "recorded_digest": recording.digest}
        click.echo(json.dumps(result.as_json(outcome.result) | verdict, allow_nan=False))
        return matches
    click.echo(printable("\n".join(summary_lines(outcome, run.topology, run.job))))
    if matches:
        click.echo(row("replay", "the digest matches the recorded one"))
        return True
    hint = "a program may depend on more than its seed, or a file was changed, or left by the first run"
    if recording.digest is None:
        hint = "that run lost its workers"
    elif recording.made_by != own_version():
        hint = f"digests compare only within a version, and this run is from {recording.made_by}"
    click.echo(printable(row("DIFFERENT", f"the recorded digest is {recording.digest or 'unknown'}; {hint}")))
    return False
