"""`fabriclab.drill`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from fabriclab.api.inputs import (
    read_changes,
    read_faults,
    read_fidelity,
    read_job_keys,
    read_out_folder,
    read_run_options,
)
from fabriclab.api.keywords import (
    Assignments,
    FidelityKeywords,
    Number,
    RecordKeywords,
    as_list,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.drill import report_lines
from fabriclab.api.render.junit import JunitCase, require_room_for_junit, write_junit
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.core.units import US
from fabriclab.core.wording import count
from fabriclab.model.fidelity import NOT_VERIFIED, Fidelity
from fabriclab.model.job_options import PathName, RaceOptions
from fabriclab.orchestrator.experiments.drill.checks import Check, DrillReport
from fabriclab.orchestrator.experiments.drill.load import Amendments, Drill, drill_from_keys, read_drills
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.orchestrator.jobs.script_runs import as_second_run
from fabriclab.orchestrator.records.keeping import execute_and_keep, require_room_for_capture
from fabriclab.orchestrator.results.json_fields import only_with
from fabriclab.orchestrator.results.result import Result

# A file, a folder of them, a bundled name, or the keys of a drill file.
DrillSource = PathName | Mapping[str, Any]


class DrillKeywords(FidelityKeywords, RecordKeywords, RaceOptions, total=False):
    params: Assignments | None
    ranks: Number | None
    spares: Number | None
    spare_servers: Number | None


@dataclass(frozen=True)
class DrillVerdict:
    name: str
    ok: bool
    slowdown: float | None
    recovery_us: float | None
    checks: list[Check]
    # Of the run with the faults.
    result: Result

    @classmethod
    def of(cls, report: DrillReport) -> DrillVerdict:
        return cls(
            name=report.drill.name,
            ok=report.ok,
            slowdown=report.slowdown,
            recovery_us=report.recovery and report.recovery / US,
            checks=list(report.checks()),
            result=report.outcome.result,
        )


@dataclass(kw_only=True, repr=False)
class DrillResult(CommandResult):
    ok: bool
    # None for a drill that was submitted to a cluster.
    cut_short: bool | None = field(default=None, metadata=only_with("cut_short"))
    # The cheapest at which any of the drills ran.
    fidelity: str = Fidelity.FULL.value
    drills: list[DrillVerdict]

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """The table `drills` has a row for each drill, and `checks` one for each of their checks."""
        if table == "checks":
            return [{"drill": each.name, **check._asdict()} for each in self.drills for check in each.checks]
        if table not in (None, "drills"):
            return super().records(table)
        return [
            {
                "name": each.name,
                "ok": each.ok,
                "slowdown": each.slowdown,
                "recovery_us": each.recovery_us,
                "time_us": each.result.time_us,
                "fidelity": each.result.fidelity,
            }
            for each in self.drills
        ]


@takes(DrillKeywords)
def drill(
    drill: DrillSource | Sequence[DrillSource],
    *,
    junit: PathName | None = None,
    listener: Listener = PYTHON,
    **options: Unpack[DrillKeywords],
) -> DrillResult:
    """Runs faults with expectations. A drill that misses them gives a result whose `ok` is false."""
    amendments = read_amendments(options, listener, usual_workers=None)
    drills = [each for source in as_list(drill) for each in drills_in(source, amendments)]
    if not drills:
        raise ConfigError("drill: is empty; name one or more")
    folder = read_out_folder(options.get("out"), listener)
    for each in drills:
        require_room_for_capture(each.run, folder)
    junit_file = None if junit is None else Path(path_text("junit", junit))
    if junit_file is not None:
        with option(listener.spell("junit")):
            require_room_for_junit(junit_file, folder)

    reports: list[DrillReport] = []
    text: list[str] = []
    try:
        for each in drills:
            own_folder = unused_like(folder / each.name) if folder and len(drills) > 1 else folder
            reports.append(_run(each, own_folder, listener))
            gap = [""] if text else []
            lines = [*gap, *report_lines(reports[-1])]
            text += lines
            listener.on_output(lines)
    finally:
        # Whatever stopped the suite, the verdicts so far are kept, and no earlier report passes for this one.
        unfinished = [each.name for each in drills[len(reports) :]]
        verdicts = [DrillVerdict.of(report) for report in reports]
        totals = _totals(verdicts, len(unfinished))
        result = DrillResult(
            ok=all(each.ok for each in verdicts) and not unfinished,
            cut_short=bool(unfinished),
            fidelity=max((each.run.fidelity for each in drills), key=list(Fidelity).index).value,
            drills=verdicts,
            _lines=(text + totals).copy,
        )
        try:
            if junit_file is not None:
                write_junit(junit_file, "drills", list(map(_as_case, reports)), unfinished)
        finally:
            listener.on_output(totals)
            listener.on_result(result)
    return result


def _as_case(report: DrillReport) -> JunitCase:
    result = report.outcome.result
    return JunitCase(
        name=report.drill.name,
        seconds=result.wall_s,
        misses=[f"{each.name}: {each.got}; wanted {each.wanted}" for each in report.checks() if not each.ok],
        output=list(report_lines(report)),
        properties={"fidelity": result.fidelity, "caveats": "; ".join(result.caveats)}
        if result.caveats
        else {},
    )


def read_amendments(
    options: Mapping[str, Any], listener: Listener, *, usual_workers: int | None
) -> Amendments:
    return Amendments(
        options=read_run_options(options, usual_workers=usual_workers),
        spell=listener.spell,
        job=read_job_keys(options, listener),
        changes=read_changes(options, listener),
        faults=read_faults(options, listener),
        fidelity=read_fidelity(options.get("fidelity"), listener),
    )


def drills_in(source: DrillSource, amendments: Amendments) -> list[Drill]:
    if isinstance(source, Mapping):
        return [drill_from_keys(source, amendments)]
    return read_drills(path_text("drill", source), amendments)


def _run(drill: Drill, folder: Path | None, listener: Listener) -> DrillReport:
    for note in drill.run.topology.notes:
        listener.on_warning(note)
    with listener.running_programs(), listener.watching(drill.run.job_set) as observe:
        started = time.time_ns()
        outcome = execute_and_keep(drill.run, folder, observe, drill.deaths)
        if not (drill.run.topology.faults or drill.deaths):
            return DrillReport(drill, outcome, clean=outcome)
        second = drill.without_faults()
        second.job_set = as_second_run(second.job_set, started)
        return DrillReport(drill, outcome, clean=second.execute(observe))


def _totals(verdicts: list[DrillVerdict], unfinished: int) -> list[str]:
    """The lines that close a suite. One drill alone needs none."""
    total = len(verdicts) + unfinished
    if not verdicts or total == 1:
        return []
    passed = len([each for each in verdicts if each.ok])
    rest = f"; cut short, with {unfinished:,} not finished" if unfinished else ""
    if unverified := [each for each in verdicts if each.result.caveats]:
        rest += f"; in {len(unverified):,}, {NOT_VERIFIED}"
    return ["", f"{passed} of {count(total, 'drill')} passed{rest}"]
