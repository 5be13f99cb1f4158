"""`fabriclab import`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from fabriclab.cli.render.streams import printable, row
from fabriclab.core.parsing import option
from fabriclab.orchestrator.files.writing import require_new_file, write_file
from fabriclab.orchestrator.importing.convert import convert


def import_file(file: str, out: str, named: str | None, as_json: bool, **options: str | None) -> None:
    with option("--out"):
        require_new_file(Path(out))
    imported = convert(Path(file), named, {key: value for key, value in options.items() if value is not None})
    write_file(Path(out), imported.text)
    for warning in imported.warnings:
        click.echo(printable(f"warning: {file}: {warning}"), err=True)
    if as_json:
        remarks = {"notes": imported.notes, "warnings": imported.warnings}
        click.echo(json.dumps({"version": 1, "format": imported.format, **imported.counts, **remarks}))
        return
    counts = ", ".join(f"{what}: {number:,}" for what, number in imported.counts.items())
    notes = (row(*each.split(": ", 1)) for each in imported.notes)
    click.echo(
        printable("\n".join([row("imported", f"{imported.format}; {counts}"), *notes, row("wrote", out)]))
    )
