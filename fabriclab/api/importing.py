"""`fabriclab.import_file`, which is the command `import`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from fabriclab.api.keywords import (
    Number,
    flag_text,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.parsing import option
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.files.writing import require_new_file, write_file
from fabriclab.orchestrator.importing.convert import convert
from fabriclab.orchestrator.results.json_fields import only_with


@dataclass(kw_only=True, repr=False)
class ImportResult(CommandResult):
    format: str
    # A topology has these three counts.
    xpus: int | None = field(default=None, metadata=only_with("xpus"))
    switches: int | None = field(default=None, metadata=only_with("xpus"))
    cables: int | None = field(default=None, metadata=only_with("xpus"))
    # Traffic has these three.
    flows: int | None = field(default=None, metadata=only_with("flows"))
    ranks: int | None = field(default=None, metadata=only_with("flows"))
    bytes: int | None = field(default=None, metadata=only_with("flows"))
    notes: list[str]
    warnings: list[str]


@takes()
def import_file(
    file: PathName,
    *,
    out: PathName,
    format: str | None = None,
    topology: PathName | None = None,
    packet_size: Number | None = None,
    start_unit: str | None = None,
    ranks: Number | None = None,
    count: Number | None = None,
    load: float | str | None = None,
    rate: str | None = None,
    seed: Number | None = None,
    listener: Listener = PYTHON,
) -> ImportResult:
    """Turns a topology or traffic file of SimAI, HPCC, ASTRA-sim or htsim into one of ours, at `out`."""
    file = path_text("file", file)
    out = path_text("out", out)
    with option(listener.spell("out")):
        require_new_file(Path(out))
    options = {
        "topology": topology,
        "packet_size": packet_size,
        "start_unit": start_unit,
        "ranks": ranks,
        "count": count,
        "load": load,
        "rate": rate,
        "seed": seed,
    }
    given = {key: str(value) for key, value in options.items() if value is not None}
    imported = convert(Path(file), flag_text(format), given, listener.spell)
    write_file(Path(out), imported.text)
    for warning in imported.warnings:
        listener.on_remark(f"warning: {file}: {warning}")

    counts = ", ".join(f"{what}: {number:,}" for what, number in imported.counts.items())
    lines = [row("imported", f"{imported.format}; {counts}")]
    lines += [row(*note.split(": ", 1)) for note in imported.notes]
    lines.append(row("wrote", out))
    return ImportResult(
        format=imported.format,
        **imported.counts,
        notes=imported.notes,
        warnings=imported.warnings,
        _lines=lines.copy,
    )
