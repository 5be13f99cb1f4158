"""`fabriclab diagnose`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from fabriclab.cli.observed import from_cluster, require_no_cluster
from fabriclab.cli.streams import printable, row
from fabriclab.cli.summary import finding_lines
from fabriclab.core.units import format_time
from fabriclab.orchestrator.diagnosis.rules import diagnose, without_findings
from fabriclab.orchestrator.records.folder import read_observation

VERSION = 1


def show_diagnosis(folder: str | None, as_json: bool, **where: str | None) -> None:
    if folder is None:
        seen = from_cluster(**where)
        observation, which = seen.observation, f"job {seen.job}{'' if seen.result else ', still running'}: "
    else:
        require_no_cluster(folder, **where)
        observation, which = read_observation(Path(folder)), ""
    findings = diagnose(observation)
    if as_json:
        click.echo(json.dumps({"version": VERSION, "findings": [each._asdict() for each in findings]}))
        return
    head = row("looked at", f"{which}{observation.job}, for {format_time(observation.time)}")
    lines = [line for each in findings for line in ("", *finding_lines(each))] or [
        row("result", without_findings(observation))
    ]
    click.echo(printable("\n".join([head, *lines])))
