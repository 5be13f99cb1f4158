"""`fabriclab.report`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.recalling import latest_seen
from fabriclab.api.keywords import (
    ClusterKeywords,
    optional_path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.parsing import option
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.files.writing import require_replaceable, write_file
from fabriclab.orchestrator.records.folder import BENCH, COMPARE
from fabriclab.reporting.markup import PAGE_START
from fabriclab.reporting.run_page import run_page
from fabriclab.reporting.subject import Subject
from fabriclab.reporting.sweep_pages import bench_page, comparison_page
from fabriclab.reporting.trace import TRACE_START, trace_of

_USUAL_PAGE = "report.html"


@dataclass(kw_only=True, repr=False)
class ReportResult(CommandResult):
    page: Path
    # The folder of a benchmark or a comparison has no trace.
    trace: Path | None

    def __repr__(self) -> str:
        return f"ReportResult(page={self.page!r}, trace={self.trace!r})"


@takes(ClusterKeywords)
def report(
    folder: PathName | None = None,
    *,
    out: PathName | None = None,
    listener: Listener = PYTHON,
    **where: Unpack[ClusterKeywords],
) -> ReportResult:
    """Draws a run folder, or else a cluster's running or latest job, as a page and a trace."""
    access = ClusterAccess.of(**where, spell=listener.spell)
    folder = optional_path_text("folder", folder)
    page = _page_path(folder, optional_path_text("out", out))
    trace = page.with_name(f"{page.stem}.trace.json")
    if folder is not None:
        access.refuse_beside(folder)
    if folder is not None and Path(folder, BENCH).exists():
        texts = {page: bench_page(Path(folder))}
    elif folder is not None and Path(folder, COMPARE).exists():
        texts = {page: comparison_page(Path(folder))}
    else:
        subject = (
            Subject.of_cluster(latest_seen(access)) if folder is None else Subject.of_folder(Path(folder))
        )
        texts = {page: run_page(subject), trace: trace_of(subject)}
    with option(listener.spell("out")):
        for path in texts:
            require_replaceable(path, PAGE_START if path == page else TRACE_START)
    for path, text in texts.items():
        write_file(path, text)
    lines = [row("report", str(page))]
    if trace in texts:
        lines.append(row("trace", f"{trace}, for Perfetto"))
    return ReportResult(page=page, trace=trace if trace in texts else None, _lines=lines.copy)


def _page_path(folder: str | None, out: str | None) -> Path:
    page = Path(folder or ".", _USUAL_PAGE) if out is None else Path(out)
    is_folder = page.is_dir() or (out or "").endswith("/")
    return page / _USUAL_PAGE if is_folder else page
