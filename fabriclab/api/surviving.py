"""`fabriclab.availability`."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Unpack

from fabriclab.api.availability_cases import plan_cases
from fabriclab.api.inputs import (
    checked_source,
    sweep_texts,
)
from fabriclab.api.keywords import Assignments, Number, as_list, optional_path_text, path_text, takes
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.availability import as_text
from fabriclab.api.render.availability_notes import job_notes, rate_notes, trace_notes
from fabriclab.api.render.table import figure
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, real_number, whole_number
from fabriclab.core.units import DAY, SECOND, parse_time
from fabriclab.model.job_options import (
    BuiltInOptions,
    CommonOptions,
    FileOptions,
    PathName,
    ProgramOption,
)
from fabriclab.orchestrator.experiments.availability.case import Case
from fabriclab.orchestrator.experiments.availability.fault_trace import FaultTrace, read_fault_trace
from fabriclab.orchestrator.experiments.availability.incident import Stall, write_incident
from fabriclab.orchestrator.experiments.availability.outages import Cause
from fabriclab.orchestrator.experiments.availability.rates import (
    Rates,
    default_rates,
    rates_in,
    read_rates,
)
from fabriclab.orchestrator.experiments.availability.rows import Row, Spread
from fabriclab.orchestrator.experiments.availability.timeline import Effect, History
from fabriclab.orchestrator.experiments.compare.sweeps import combinations
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.writing import require_new_file, require_replaceable, write_file
from fabriclab.orchestrator.results.result import Counts
from fabriclab.orchestrator.topology.loading.load import Source
from fabriclab.reporting.availability_page import availability_page
from fabriclab.reporting.markup import PAGE_START

_USUAL_DAYS = 30
_MAX_DAYS = 36_500
_USUAL_SEEDS = 8
_MAX_SEEDS = 1_000
_MAX_FAILURES = 200_000
_SECONDS_BETWEEN_UPDATES = 0.2


class AvailabilityKeywords(BuiltInOptions, ProgramOption, FileOptions, CommonOptions, total=False):
    """Each means what the flag of the same name does."""

    set: Assignments | None
    checkpoint_every: str | None
    checkpoint_cost: str | None
    restart: str | None
    timeout: str | None
    cordon: bool | str | None


@dataclass(kw_only=True, repr=False)
class AvailabilityResult(CommandResult):
    _main_table: ClassVar[str] = "rows"

    days: float
    seeds: list[int]
    # These four repeat those of the first row.
    goodput: float
    goodput_spread: Spread
    stops: float
    lost: Counts
    rows: list[Row]
    notes: list[str]
    # The files that were written.
    plot: str | None
    drill: str | None

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """`incidents` and `by_seed` are those of all rows, each with its row's topology and sweep."""
        if table not in ("incidents", "by_seed"):
            return super().records(table)
        rows = self.to_json()["rows"]
        return [{"topology": row["topology"], **row["sweep"], **each} for row in rows for each in row[table]]


@takes(AvailabilityKeywords)
def availability(
    topologies: Source | Sequence[Source],
    *,
    days: float | str | None = None,
    failures: PathName | Mapping[str, Any] | None = None,
    sweep: Assignments | None = None,
    seeds: Number = _USUAL_SEEDS,
    seed: Number = 0,
    incidents: bool = False,
    export: Number | None = None,
    drill: PathName | None = None,
    plot: PathName | None = None,
    listener: Listener = PYTHON,
    **options: Unpack[AvailabilityKeywords],
) -> AvailabilityResult:
    """Takes one job through days or years of failures and repairs, on each topology.

    `failures` is a file of rates, its keys as a dict, or a trace. `export` is the number of an incident of
    the first seed, which is written to `drill`.
    """
    spell = listener.spell
    sources = [checked_source(each) for each in as_list(topologies)]
    if not sources:
        raise ConfigError("topologies: is empty; name one or more")
    given = _read_failures(failures, listener)
    with option(spell("days")):
        period = _period(days, given)
    with option(spell("seed")):
        first_seed = whole_number(seed, 0, 2**64 - 1)
    with option(spell("seeds")):
        seed_count = whole_number(seeds, 1, _MAX_SEEDS)
    seed_range = range(first_seed, first_seed + (1 if isinstance(given, FaultTrace) else seed_count))
    plot = optional_path_text("plot", plot)
    if plot is not None:
        with option(spell("plot")):
            require_replaceable(Path(plot), PAGE_START)
            if Path(plot).suffix.lower() not in (".html", ".htm"):
                raise ConfigError(f"the plot is a web page, so end its name with .html; {plot} does not")
    swept = combinations(sweep_texts(sweep), spell("sweep"))
    cases = list(plan_cases(sources, swept, given, options, listener))
    _require_few_failures(cases, period, listener)
    wanted = _wanted_export(export, drill, cases, period, first_seed, listener)

    rows, history = _run_cases(cases, period, seed_range, listener)
    notes = list(job_notes(cases, rows, spell))
    notes += dict.fromkeys(
        trace_notes(given, cases, period) if isinstance(given, FaultTrace) else rate_notes(given)
    )
    title = _title(rows, period, None if isinstance(given, FaultTrace) else seed_range)
    lines = list(as_text(rows, title, notes, with_incidents=incidents))
    if plot is not None:
        write_file(Path(plot), availability_page(rows, period / DAY, title, notes))
        lines.append(f"The plot is in {plot}.")
    if wanted:
        number, path = wanted
        with listener.long_work("running the incident as a drill"):
            _export(cases[0], history, number, first_seed, path)
        lines.append(f"Incident {number} is in {path}, for 'fabriclab drill'.")
    return AvailabilityResult(
        days=period / DAY,
        seeds=list(seed_range),
        goodput=rows[0].goodput,
        goodput_spread=rows[0].goodput_spread,
        stops=rows[0].stops,
        lost=rows[0].lost,
        rows=rows,
        notes=notes,
        plot=plot,
        drill=str(wanted[1]) if wanted else None,
        _lines=lines.copy,
    )


def _read_failures(failures: object, listener: Listener) -> Rates | FaultTrace:
    if failures is None:
        return default_rates()
    if isinstance(failures, Mapping):
        return rates_in(Document.of(failures, listener.spell("failures")))
    path = Path(path_text("failures", failures))
    return read_rates(path) if path.suffix.lower() in (".yaml", ".yml", ".json") else read_fault_trace(path)


def _period(days: object, given: Rates | FaultTrace) -> int:
    """A trace is replayed to the end of its last day."""
    if isinstance(given, FaultTrace) and given.length >= _MAX_DAYS * DAY:
        raise ConfigError(
            f"{given.path} runs to day {given.length // DAY:,}, and the limit is {_MAX_DAYS:,}; "
            "count its days from the start of the trace"
        )
    if days is None:
        return DAY * (given.length // DAY + 1 if isinstance(given, FaultTrace) else _USUAL_DAYS)
    if isinstance(days, str) and days[:1].isdecimal() and days[-1].isalpha():
        days = parse_time(days) / DAY
    return round(real_number(days, 0.001, _MAX_DAYS) * DAY / SECOND) * SECOND


def _require_few_failures(cases: list[Case], period: int, listener: Listener) -> None:
    most = max(case.source.expected(period) for case in cases)
    if most > _MAX_FAILURES:
        raise ConfigError(
            f"{listener.spell('days')}: about {most:,.0f} failures would come in this period, and the "
            f"limit is {_MAX_FAILURES:,} for a seed; shorten it, or check that each mtbf is a single part's"
        )


def _wanted_export(
    export: object, drill: object, cases: list[Case], period: int, seed: int, listener: Listener
) -> tuple[int, Path] | None:
    """The incident's number and the drill's path, checked before the long work starts."""
    spell = listener.spell
    if export is None:
        if drill is not None:
            raise ConfigError(
                f"{spell('drill')}: names the file for {spell('export')}; add that, or leave it out"
            )
        return None
    with option(spell("export")):
        if len(cases) > 1:
            raise ConfigError("each row has its own incidents; name one topology, and sweep nothing")
        failures = len(cases[0].source.during(period, seed))
        if not failures:
            raise ConfigError("nothing fails in this period; lengthen it, or use another seed")
        number = whole_number(export, 1, failures)
    path = Path(optional_path_text("drill", drill) or f"incident-{number}.yaml")
    with option(spell("drill")):
        require_new_file(path)
    return number, path


def _run_cases(cases: list[Case], period: int, seeds: range, listener: Listener) -> tuple[list[Row], History]:
    """The rows, and the history of the last row's first seed."""
    rows: list[Row] = []
    started = time.monotonic()
    next_update = started

    def show_progress(case: Case, seed: int, now: int) -> None:
        nonlocal next_update
        if (wall := time.monotonic()) >= next_update:
            next_update = wall + _SECONDS_BETWEEN_UPDATES
            listener.on_progress(
                f"row {len(rows) + 1:,} of {len(cases):,}, seed {seed}, day {now / DAY:,.1f}, "
                f"{case.timer.states_timed:,} states timed, {wall - started:.0f} s wall"
            )

    try:
        for case in cases:
            row, history = case.run(period, seeds, functools.partial(show_progress, case))
            rows.append(row)
    finally:
        listener.on_progress("")
    return rows, history


def _title(rows: list[Row], period: int, seeds: range | None) -> str:
    names = ", ".join(dict.fromkeys(each.topology for each in rows))
    title = f"{figure(period / DAY)} {'day' if period == DAY else 'days'} of failures on {names}"
    if seeds is None:
        return f"{title}, from a trace"
    return f"{title}, " + (f"mean of seeds {seeds[0]} to {seeds[-1]}" if seeds[1:] else f"seed {seeds[0]}")


def _export(case: Case, history: History, number: int, seed: int, path: Path) -> None:
    incident = history.incidents[number - 1]
    outage = incident.outage
    stall = None
    if incident.effect is Effect.STALLED and outage.end is not None:
        stall = Stall(outage.end - outage.start, case.policy.timeout)
    write_incident(
        path,
        case.timer,
        standing=incident.broken_before,
        placement=incident.placement,
        new=outage.part,
        stall=stall,
        is_crash=outage.cause is Cause.SOFTWARE,
        heading=f"Incident {number} of {case.topology} with seed {seed}, on day {outage.start / DAY:.2f}: "
        f"{outage.cause} failure {'on' if outage.cause is Cause.SOFTWARE else 'of'} {outage.part.name}.",
    )
