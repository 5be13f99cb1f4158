"""`fabriclab fault`, `logs` and `export`."""

from __future__ import annotations

import json
import shlex
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from fabriclab.cli.render.streams import printable
from fabriclab.cli.shared.connecting import connect
from fabriclab.cli.shared.recalling import job_of, log_of
from fabriclab.cli.shared.wall import seconds_of
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.orchestrator.cluster.drill_export import as_drill
from fabriclab.orchestrator.cluster.event_log import line_of
from fabriclab.orchestrator.cluster.messages import ClearFaults, GetLogs, Inject, LogEntry
from fabriclab.orchestrator.files.writing import require_new_file, unused_like, whole_folder, write_file
from fabriclab.orchestrator.results.result import as_json as plain
from fabriclab.orchestrator.topology.faults.entries import parse_fault


def inject_fault(text: str | None, wall: str | None, clear: bool, **where: Any) -> None:
    if clear == (text is not None) or (clear and wall):
        raise ConfigError("give either a FAULT, such as kill=sw0, or --clear")
    question: Inject | ClearFaults = ClearFaults()
    if text is not None:
        question = Inject(
            plain(parse_fault(text, "fault").data), None if wall is None else seconds_of("--wall", wall)
        )
    with connect(**where) as client:
        click.echo(printable(client.ask(question, str)))


def show_logs(follow: bool, as_json: bool, **where: Any) -> None:
    entries = log_of(**where)
    if as_json and not follow:
        click.echo(json.dumps({"version": 1, "entries": msgspec.to_builtins(entries)}))
        return
    _print_entries(entries, as_json)
    if not follow:
        return
    last = entries[-1].number if entries else 0
    with connect(**where) as client:
        while True:
            time.sleep(0.5)
            if entries := client.ask(GetLogs(last), list[LogEntry]):
                _print_entries(entries, as_json)
                last = entries[-1].number


def _print_entries(entries: list[LogEntry], as_json: bool) -> None:
    for entry in entries:
        click.echo(json.dumps(msgspec.to_builtins(entry)) if as_json else printable(line_of(entry)))


def export_job(job: int | None, out: str | None, **where: Any) -> None:
    with option("--out"):
        if out is not None:
            require_new_file(Path(out))
    view = job_of(job, **where)
    files = unused_like(Path(out or "drill").with_suffix(".files"))
    with tempfile.TemporaryDirectory(prefix="fabriclab-") as scratch:
        text = as_drill(view, Path(scratch), files.name)
        if any(Path(scratch).iterdir()):
            if out is None:
                raise ConfigError(
                    f"job {view.number} has files of its own; give --out FILE to put them beside"
                )
            with whole_folder(files, last="") as draft:
                shutil.copytree(scratch, draft, dirs_exist_ok=True)
    if out is None:
        click.echo(text, nl=False)
        return
    write_file(Path(out), text)
    click.echo(printable(f"repeat job {view.number} with: fabriclab drill {shlex.quote(out)}"))
