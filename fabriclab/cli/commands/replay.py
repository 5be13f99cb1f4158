"""`fabriclab replay`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.render.progress import progress_line
from fabriclab.cli.render.streams import printable, row, stdout_to_stderr
from fabriclab.cli.render.summary import error_lines, summary_lines
from fabriclab.cli.shared.flags import spell_flag
from fabriclab.orchestrator.records.folder import Recording, load_run
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.records.matching import differences
from fabriclab.orchestrator.results import result
from fabriclab.orchestrator.run.launch import AUTO, RunOptions


def replay_run(folder: str, workers: str | None, as_json: bool, **flags: Any) -> bool:
    recording = load_run(Path(folder), RunOptions(workers=workers or AUTO, **flags), spell_flag)
    run = recording.run
    with stdout_to_stderr(), progress_line(run.job_set) as observe:
        outcome = execute_and_keep(run, None, observe, recording.deaths)
    changes = _changes(recording, outcome.result)
    for line in error_lines(outcome.failures, outcome.result.ranks):
        click.echo(printable(line), err=True)
    if as_json:
        verdict = {
            "matches": not changes,
            "differences": changes,
            "recorded_digest": recording.digest,
            "recorded_by": recording.made_by,
            "times_compared": recording.ending is None,
        }
        click.echo(json.dumps(result.as_json(outcome.result) | verdict, allow_nan=False))
    else:
        lines = [*summary_lines(outcome, run.topology, run.job_set), *_verdict_lines(recording, changes)]
        click.echo(printable("\n".join(lines)))
    return not changes


def _changes(recording: Recording, replayed: result.Result) -> list[str]:
    if recording.ending:
        return list(differences(recording.ending, replayed))
    if recording.digest is None:
        return ["the recorded digest is unknown; that run lost its workers"]
    if recording.digest != replayed.digest:
        hint = "a program may depend on more than its seed, or a file was changed, or left by the first run"
        if recording.run.job_set.runs_scripts:
            hint += "; keep checkpoints in {checkpoints}"
        return [f"the recorded digest is {recording.digest}; {hint}"]
    return []


def _verdict_lines(recording: Recording, changes: list[str]) -> Iterator[str]:
    if recording.ending:
        recorder = f"another version of fabriclab ({recording.made_by}) recorded this run"
        yield row("version", f"{recorder}, so times were not compared")
    for change in changes:
        yield row("DIFFERENT", change)
    if not changes and recording.ending:
        yield row("replay", "the verdict, the errors' types and the returned results match")
    elif not changes:
        yield row("replay", "the digest matches the recorded one")
