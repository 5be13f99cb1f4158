"""A drill's verdict in a few lines for a person."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.api.render.paths import telemetry_lines
from fabriclab.api.render.rollout import rollout_lines
from fabriclab.api.render.summary import finding_lines, setup_lines, timeline_lines
from fabriclab.api.render.text import row
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.jobs.descriptions import describe_run


def report_lines(report: DrillReport) -> Iterator[str]:
    run = report.drill.run
    faulty = report.outcome.result
    clean = report.clean.result
    yield row(
        "passed" if report.ok else "FAILED", f"{report.drill.name}: {describe_run(run.job_set, run.topology)}"
    )
    yield from setup_lines(run.topology, faulty)
    yield from timeline_lines(faulty)
    yield from rollout_lines(faulty)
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
    yield from telemetry_lines(report.outcome.observation)
    for warning in report.warnings:
        yield row("warning", warning)
    for check in report.checks():
        yield row("met" if check.ok else "NOT MET", f"{check.name}: {check.got}; wanted {check.wanted}")
    if report.outcome.capture:
        yield row("capture", str(report.outcome.capture))
    yield row("seed", f"{faulty.seed}, digest {faulty.digest or 'unknown'}")
