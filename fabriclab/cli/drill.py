"""`fabriclab drill`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.flags import assignments, given_job_keys, spell_flag, take_run_options
from fabriclab.cli.junit import require_room_for_junit, write_junit
from fabriclab.cli.progress import progress_line
from fabriclab.cli.streams import printable, row, stdout_to_stderr
from fabriclab.cli.summary import finding_lines, timeline_lines
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.drill.checks import DrillReport
from fabriclab.orchestrator.drill.load import Amendments, Drill, read_drills
from fabriclab.orchestrator.faults.entries import parse_fault
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.run import result
from fabriclab.orchestrator.run.descriptions import count, describe_job
from fabriclab.orchestrator.run.request import option
from fabriclab.orchestrator.topology.bursts import burst_note


def run_drills(names: list[str], junit: str | None, out: str | None, as_json: bool, **flags: Any) -> bool:
    amendments = amendments_from(**flags)
    drills = [drill for name in names for drill in read_drills(name, amendments)]
    folder = unused_folder(out, spell_flag)
    with option("--junit"):
        if junit is not None:
            require_room_for_junit(Path(junit), folder)
    reports = []
    for drill in drills:
        reports.append(
            _run(drill, unused_like(folder / drill.name) if folder and len(drills) > 1 else folder)
        )
        if not as_json:
            click.echo(printable("\n" * (len(reports) > 1) + "\n".join(report_lines(reports[-1]))))
    passed = sum(report.ok for report in reports)
    if junit is not None:
        write_junit(Path(junit), reports, report_lines)
    if as_json:
        document = {"version": 1, "ok": passed == len(reports), "drills": list(map(report_document, reports))}
        click.echo(json.dumps(document, allow_nan=False))
    elif len(reports) > 1:
        click.echo(f"\n{passed} of {count(len(reports), 'drill')} passed")
    return passed == len(reports)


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
    with stdout_to_stderr(), progress_line(drill.run.job) as observe:
        outcome = execute_and_keep(drill.run, folder, observe, drill.deaths)
        clean = (
            drill.without_faults().execute(observe) if drill.run.topology.faults or drill.deaths else outcome
        )
    return DrillReport(drill, outcome, clean)


def report_lines(report: DrillReport) -> Iterator[str]:
    run, faulty, clean = report.drill.run, report.outcome.result, report.clean.result
    yield row(
        "passed" if report.ok else "FAILED", f"{report.drill.name}: {describe_job(run.job, run.topology)}"
    )
    if note := burst_note(run.topology):
        yield row("bursts", note)
    yield from timeline_lines(faulty)
    took = format_time(faulty.time_us * US)
    if report.slowdown is None or report.clean is report.outcome:
        yield row("time", took + ("" if clean.ok else "; the job fails without faults too"))
    else:
        yield row(
            "slowdown",
            f"{report.slowdown:.2f}: {took}, against {format_time(clean.time_us * US)} without faults",
        )
    if report.first_finding and (report.drill.expect.diagnosis or not faulty.ok):
        yield from finding_lines(report.first_finding)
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
