"""`fabriclab report`."""

from __future__ import annotations

from pathlib import Path

import click

from fabriclab.cli.render.streams import printable, row
from fabriclab.cli.shared.observed import from_cluster, require_no_cluster
from fabriclab.core.parsing import option
from fabriclab.orchestrator.files.writing import require_replaceable, write_file
from fabriclab.orchestrator.records.folder import BENCH, COMPARE
from fabriclab.reporting.markup import PAGE_START
from fabriclab.reporting.run_page import run_page
from fabriclab.reporting.subject import Subject
from fabriclab.reporting.sweep_pages import bench_page, comparison_page
from fabriclab.reporting.trace import TRACE_START, trace_of


def write_report(folder: str | None, out: str | None, **where: str | None) -> None:
    page = Path(folder or ".", "report.html") if out is None else Path(out)
    page = page / "report.html" if page.is_dir() or (out or "").endswith("/") else page
    trace = page.with_name(f"{page.stem}.trace.json")
    texts = {}
    if folder is not None:
        require_no_cluster(folder, **where)
    if folder is not None and Path(folder, BENCH).exists():
        texts[page] = bench_page(Path(folder))
    elif folder is not None and Path(folder, COMPARE).exists():
        texts[page] = comparison_page(Path(folder))
    else:
        subject = (
            Subject.of_cluster(from_cluster(**where)) if folder is None else Subject.of_folder(Path(folder))
        )
        texts = {page: run_page(subject), trace: trace_of(subject)}
    with option("--out"):
        for path in texts:
            require_replaceable(path, PAGE_START if path == page else TRACE_START)
    for path, text in texts.items():
        write_file(path, text)
        click.echo(
            printable(row("report", str(path)) if path == page else row("trace", f"{path}, for Perfetto"))
        )
