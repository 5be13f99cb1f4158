"""`fabriclab diagnose`."""

from __future__ import annotations

import json

import click

from fabriclab.cli.observed import from_cluster, from_folder
from fabriclab.cli.streams import printable, row
from fabriclab.cli.summary import finding_lines
from fabriclab.core.units import format_time
from fabriclab.orchestrator.diagnosis.rules import diagnose

VERSION = 1


def show_diagnosis(folder: str | None, as_json: bool, **where: str | None) -> None:
    if folder is None:
        seen = from_cluster(**where)
        observation, which = seen.observation, f"job {seen.job}{'' if seen.result else ', still running'}: "
    else:
        observation, which = from_folder(folder, **where), ""
    findings = diagnose(observation)
    if as_json:
        click.echo(json.dumps({"version": VERSION, "findings": [each._asdict() for each in findings]}))
        return
    head = row("looked at", f"{which}{observation.job}, for {format_time(observation.time)}")
    lines = [line for each in findings for line in ("", *finding_lines(each))] or [
        row("healthy", "no finding")
    ]
    click.echo(printable("\n".join([head, *lines])))
