"""`fabriclab diagnose`."""

from __future__ import annotations

import json
from pathlib import Path

import click
import msgspec

from fabriclab.cli.render.streams import printable, row
from fabriclab.cli.render.summary import finding_lines
from fabriclab.cli.shared.observed import from_cluster, require_no_cluster
from fabriclab.core.errors import Aborted
from fabriclab.core.units import format_time
from fabriclab.numerics import values
from fabriclab.orchestrator.diagnosis.rules import diagnose, without_findings
from fabriclab.orchestrator.records.folder import RESULT, read_document, read_observation

VERSION = 1


class _Error(msgspec.Struct):
    type: str
    message: str


class _Rank(msgspec.Struct):
    rank: int
    error: _Error | None
    job: str | None = None
    killed: bool = False


class _Ending(msgspec.Struct):
    """The part of a result that says how the job ended."""

    ok: bool
    ranks: list[_Rank]


def show_diagnosis(folder: str | None, as_json: bool, **where: str | None) -> None:
    ending = None
    if folder is None:
        seen = from_cluster(**where)
        observation = seen.observation
        which = f"job {seen.job}: " if seen.result else f"job {seen.job}, still running: "
        if seen.result:
            ending = msgspec.convert(values.unpack(seen.result), _Ending)
    else:
        require_no_cluster(folder, **where)
        observation = read_observation(Path(folder))
        which = ""
        if Path(folder, RESULT).exists():
            ending = read_document(Path(folder), RESULT, _Ending)
    error = _first_error(ending) if ending else None
    findings = diagnose(observation)
    if as_json:
        document = {
            "version": VERSION,
            "error": error,
            "findings": [each._asdict() for each in findings],
        }
        click.echo(json.dumps(document))
        return
    lines = []
    if error:
        of_job = f" of {error['job']}" if "job" in error else ""
        lines.append(row("FAILED", f"{error['type']} on rank {error['rank']}{of_job}: {error['message']}"))
    lines.append(row("looked at", f"{which}{observation.job}, for {format_time(observation.time)}"))
    for finding in findings:
        lines += ["", *finding_lines(finding)]
    if not findings:
        lines.append(row("fabric" if error else "result", without_findings(observation)))
    click.echo(printable("\n".join(lines)))


def _first_error(ending: _Ending) -> dict[str, object] | None:
    """That of the lowest rank that failed by itself, not because it was killed or another failed."""
    failed = [(rank, rank.error) for rank in ending.ranks if rank.error]
    if ending.ok or not failed:
        return None
    rank, error = min(failed, key=lambda each: (each[1].type == Aborted.__name__, each[0].killed))
    first: dict[str, object] = {"type": error.type, "message": error.message, "rank": rank.rank}
    return first if rank.job is None else first | {"job": rank.job}
