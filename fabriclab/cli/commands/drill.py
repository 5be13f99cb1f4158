"""`fabriclab drill`."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.render.junit import require_room_for_junit, write_junit
from fabriclab.cli.render.progress import progress_line
from fabriclab.cli.render.streams import printable, row, stdout_to_stderr
from fabriclab.cli.render.summary import finding_lines, setup_lines, timeline_lines
from fabriclab.cli.shared.flags import assignments, given_job_keys, spell_flag, take_run_options
from fabriclab.core.parsing import option
from fabriclab.core.units import US, format_time
from fabriclab.core.wording import count
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.load import Amendments, Drill, read_drills
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.orchestrator.jobs.descriptions import describe_run
from fabriclab.orchestrator.jobs.script_runs import as_second_run
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.records.keeping import execute_and_keep, require_room_for_capture
from fabriclab.orchestrator.results import result
from fabriclab.orchestrator.topology.faults.entries import parse_fault


def run_drills(names: list[str], junit: str | None, out: str | None, as_json: bool, **flags: Any) -> bool:
    amendments = amendments_from(**flags)
    drills = [drill for name in names for drill in read_drills(name, amendments)]
    folder = unused_folder(out, spell_flag)
    for drill in drills:
        require_room_for_capture(drill.run, folder)
    with option("--junit"):
        if junit is not None:
            require_room_for_junit(Path(junit), folder)
    reports: list[DrillReport] = []
    try:
        for drill in drills:
            own_folder = unused_like(folder / drill.name) if folder and len(drills) > 1 else folder
            reports.append(_run(drill, own_folder))
            if not as_json:
                _show(reports[-1], is_first=len(reports) == 1)
    finally:
        # Whatever stopped the suite, the verdicts so far are kept, and no earlier report passes for this one.
        unfinished = [drill.name for drill in drills[len(reports) :]]
        try:
            if junit is not None:
                write_junit(Path(junit), reports, unfinished, report_lines)
        finally:
            _show_totals(reports, unfinished, as_json)
    return all(report.ok for report in reports)


def _show(report: DrillReport, *, is_first: bool) -> None:
    if not is_first:
        click.echo()
    click.echo(printable("\n".join(report_lines(report))))


def _show_totals(reports: list[DrillReport], unfinished: list[str], as_json: bool) -> None:
    passed = sum(report.ok for report in reports)
    total = len(reports) + len(unfinished)
    if as_json:
        document = {
            "version": 1,
            "ok": passed == total,
            "cut_short": bool(unfinished),
            "drills": list(map(report_document, reports)),
        }
        click.echo(json.dumps(document, allow_nan=False))
    elif reports and total > 1:
        rest = f"; cut short, with {len(unfinished):,} not finished" if unfinished else ""
        click.echo(f"\n{passed} of {count(total, 'drill')} passed{rest}")


def amendments_from(changes: list[str], faults: list[str], params: list[str], **flags: Any) -> Amendments:
    options = take_run_options(flags)
    job = given_job_keys(flags, params)
    return Amendments(
        options,
        spell_flag,
        assignments("--set", changes),
        [parse_fault(each, "--fault") for each in faults],
        job,
    )


def _run(drill: Drill, folder: Path | None) -> DrillReport:
    for note in drill.run.topology.notes:
        click.echo(printable(f"warning: {note}"), err=True)
    with stdout_to_stderr(), progress_line(drill.run.job_set) as observe:
        started = time.time_ns()
        outcome = clean = execute_and_keep(drill.run, folder, observe, drill.deaths)
        if drill.run.topology.faults or drill.deaths:
            second = drill.without_faults()
            second.job_set = as_second_run(second.job_set, started)
            clean = second.execute(observe)
    return DrillReport(drill, outcome, clean)


def report_lines(report: DrillReport) -> Iterator[str]:
    run = report.drill.run
    faulty = report.outcome.result
    clean = report.clean.result
    yield row(
        "passed" if report.ok else "FAILED", f"{report.drill.name}: {describe_run(run.job_set, run.topology)}"
    )
    yield from setup_lines(run.topology)
    yield from timeline_lines(faulty)
    took = format_time(faulty.time_us * US)
    if report.slowdown is None or report.clean is report.outcome:
        if report.has_two_runs and not clean.ok:
            took += "; the job fails without faults" + ("" if faulty.ok else " too")
        yield row("time", took)
    else:
        yield row(
            "slowdown",
            f"{report.slowdown:.2f}: {took}, against {format_time(clean.time_us * US)} without faults",
        )
    if report.first_finding and (report.drill.expect.diagnosis or not faulty.ok):
        yield from finding_lines(report.first_finding)
    for warning in report.warnings:
        yield row("warning", warning)
    for check in report.checks():
        yield row("met" if check.ok else "NOT MET", f"{check.name}: {check.got}; wanted {check.wanted}")
    if report.outcome.capture:
        yield row("capture", str(report.outcome.capture))
    yield row("seed", f"{faulty.seed}, digest {faulty.digest or 'unknown'}")


def report_document(report: DrillReport) -> dict[str, Any]:
    return {
        "name": report.drill.name,
        "ok": report.ok,
        "slowdown": report.slowdown,
        "recovery_us": report.recovery and report.recovery / US,
        "checks": [check._asdict() for check in report.checks()],
        "result": result.as_json(report.outcome.result),
    }
