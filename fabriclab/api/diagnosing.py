"""`fabriclab.diagnose`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

import msgspec

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.recalling import latest_seen
from fabriclab.api.keywords import (
    ClusterKeywords,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.summary import finding_lines
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import Aborted
from fabriclab.core.units import format_time
from fabriclab.core.wording import count
from fabriclab.model.job_options import PathName
from fabriclab.model.schedule import Schedule
from fabriclab.numerics import values
from fabriclab.orchestrator.diagnosis import rules
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.records.folder import RESULT, read_document, read_observation
from fabriclab.orchestrator.results.json_fields import only_with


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


@dataclass(frozen=True)
class JobError:
    type: str
    message: str
    rank: int
    # Its name, where several jobs ran at once.
    job: str | None = field(default=None, metadata=only_with("job"))


@dataclass(kw_only=True, repr=False)
class DiagnoseResult(CommandResult):
    _main_table = "findings"

    fidelity: str
    error: JobError | None
    # The likeliest cause comes first.
    findings: list[Finding]

    def __repr__(self) -> str:
        error = self.error and self.error.type
        return f"DiagnoseResult(error={error!r}, findings=<{count(len(self.findings), 'item')}>)"


@takes(ClusterKeywords)
def diagnose(
    folder: PathName | None = None, *, listener: Listener = PYTHON, **where: Unpack[ClusterKeywords]
) -> DiagnoseResult:
    """Says what went wrong in a run folder, or else in a cluster's running or latest job."""
    access = ClusterAccess.of(**where, spell=listener.spell)
    ending = None
    if folder is None:
        seen = latest_seen(access)
        observation = seen.observation
        which = f"job {seen.job}: " if seen.result else f"job {seen.job}, still running: "
        if seen.result:
            ending = msgspec.convert(values.unpack(seen.result), _Ending)
    else:
        access.refuse_beside(path_text("folder", folder))
        observation = read_observation(Path(folder))
        which = ""
        if Path(folder, RESULT).exists():
            ending = read_document(Path(folder), RESULT, _Ending)
    error = _first_error(ending) if ending else None
    findings = rules.diagnose(observation)

    lines = []
    if error:
        of_job = "" if error.job is None else f" of {error.job}"
        lines.append(row("FAILED", f"{error.type} on rank {error.rank}{of_job}: {error.message}"))
    lines.append(row("looked at", f"{which}{observation.job}, for {format_time(observation.time)}"))
    if blind_spots := rules.not_looked_for(observation):
        lines.append(row("fidelity", f"{observation.fidelity}: {blind_spots}"))
    if observation.schedule is Schedule.HOSTILE:
        lines.append(row("schedule", f"{observation.schedule}: no rank is blamed for computing slowly"))
    for finding in findings:
        lines += ["", *finding_lines(finding)]
    if not findings:
        lines.append(row("fabric" if error else "result", rules.without_findings(observation)))
    return DiagnoseResult(
        fidelity=observation.fidelity.value, error=error, findings=findings, _lines=lines.copy
    )


def _first_error(ending: _Ending) -> JobError | None:
    """That of the lowest rank that failed by itself, not because it was killed or another failed."""
    failed = [(rank, rank.error) for rank in ending.ranks if rank.error]
    if ending.ok or not failed:
        return None
    rank, error = min(failed, key=lambda each: (each[1].type == Aborted.__name__, each[0].killed))
    return JobError(type=error.type, message=error.message, rank=rank.rank, job=rank.job)
