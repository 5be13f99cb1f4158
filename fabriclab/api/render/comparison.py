"""The rows of `fabriclab compare`, as a table or as CSV."""

from __future__ import annotations

import csv
import io
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from fabriclab.api.render.table import WIDTH, Column, figure, table
from fabriclab.api.render.text import printable
from fabriclab.core.wording import count
from fabriclab.model.channels import cable_of
from fabriclab.model.fidelity import NOT_VERIFIED
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.llm.operations import Parallelism
from fabriclab.orchestrator.experiments.compare.rows import Row
from fabriclab.orchestrator.experiments.compare.trials import RowPlan, SkippedRow, label_of
from fabriclab.orchestrator.jobs.descriptions import describe_work
from fabriclab.orchestrator.topology.faults.fault import Fault

_WIDEST_LABEL = 28
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA = ("=", "+", "-", "@")


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    records = [flat_row(row) for row in rows]
    # A row that failed lacks the columns of a training step.
    headings = max(records, key=len).keys()
    writer.writerow(map(_cell, headings))
    writer.writerows([_cell(record.get(key)) for key in headings] for record in records)
    return text.getvalue()


def flat_row(row: Row) -> dict[str, object]:
    rest = asdict(row)
    del rest["sweep"]
    del rest["digests"]
    rest |= rest.pop("llm") or {}
    rest |= rest.pop("script") or {}
    lists = {"algorithms": " ".join(row.algorithms), "warnings": "; ".join(row.warnings)}
    lists["caveats"] = "; ".join(row.caveats)
    error = row.error and f"{row.error.type}: {row.error.message}"
    return {"topology": row.topology, **row.sweep, **rest, **lists, "error": error}


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        text = _one_line(value)
        # Some spreadsheets split cells at semicolons too.
        return ";".join(map(_never_a_formula, text.split(";")))
    return value


def _never_a_formula(text: str) -> str:
    return f"'{text}" if text.lstrip(' "').startswith(_FORMULA) else text


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def as_text(cases: list[RowPlan], rows: list[Row], seeds: range, skipped: list[SkippedRow]) -> Iterator[str]:
    has_faults = any(case.run.topology.faults for case in cases)
    yield from _wrapped(title_of(cases, seeds))
    yield ""
    labels = [_text("topology", [row.topology for row in rows])]
    labels += [_text(key, [row.sweep[key] for row in rows]) for key in rows[0].sweep]
    yield from table(labels, list(_speed(rows, has_seeds=len(seeds) > 1, has_faults=has_faults)))
    yield ""
    if any(row.llm for row in rows):
        yield from table(labels, list(_training_step(rows)))
        yield ""
    if any(row.script for row in rows):
        yield from table(labels, list(_script_step(rows)))
        yield ""
    if cases[0].run.fidelity.has_frames:
        yield from table(labels, list(_congestion(rows)))
        yield ""
    yield from table(labels, list(_price(rows)))
    left_out = [f"skipped {label_of(each.topology, each.sweep)}: {each.reason}" for each in skipped]
    if notes := [*_notes(cases, rows), *left_out, *_errors(rows, seeds)]:
        yield ""
    for note in notes:
        yield from _wrapped(note)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(_one_line(text), WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def title_of(cases: list[RowPlan], seeds: range) -> str:
    works = list(dict.fromkeys(_work(case.run.job_set) for case in cases))
    # Where a sweep makes the jobs differ, its column says how.
    work = works[0] if len(works) == 1 else works[0].split()[0]
    ranks = {case.run.job_set.ranks for case in cases}
    where = f", timed on {count(min(ranks), 'xPU')}" if len(ranks) == 1 else ""
    drawn = f"seed {seeds[0]}" if len(seeds) == 1 else f"mean of seeds {seeds[0]} to {seeds[-1]}"
    software = next((f", {case.software_note}" for case in cases if case.software_note), "")
    fidelity = cases[0].run.fidelity
    unverified = "" if fidelity.has_bytes else f"; fidelity {fidelity}, so {NOT_VERIFIED}"
    return f"{work}{where}{software}; {drawn}; times are virtual{unverified}"


def _work(job_set: JobSet) -> str:
    """Without the algorithm, which may differ between fabrics."""
    program = job_set.lone_program
    algo = program.algo_name if isinstance(program, CollectiveProgram) else ""
    return describe_work(job_set).removeprefix(algo).strip()


def _text(heading: str, cells: list[str]) -> Column:
    def short(cell: str) -> str:
        # The end of a path or a key tells more than its start.
        return cell if len(cell) <= _WIDEST_LABEL else "..." + cell[3 - _WIDEST_LABEL :]

    return Column([short(_one_line(each)) for each in ("", heading, *cells)], is_text=True)


def _figures(rows: list[Row]) -> Callable[..., Column]:
    def column(heading: str, unit: str, key: str, scale: float = 1) -> Column:
        values = (getattr(row, key) for row in rows)
        return Column([heading, unit, *(figure(value and value * scale) for value in values)])

    return column


def _speed(rows: list[Row], *, has_seeds: bool, has_faults: bool) -> Iterator[Column]:
    column = _figures(rows)
    if len({row.ranks for row in rows}) > 1:
        yield column("", "ranks", "ranks")
    used = [",".join(Path(each).name for each in row.algorithms) or "-" for row in rows]
    if set(used) != {"-"} and used != [row.sweep.get("algo") for row in rows]:
        yield _text("algorithm", used)
    yield column("cabled", "Gb/s/xPU", "cabled_Gbps_per_xpu")
    yield column("payload", "Gb/s/xPU", "Gbps_per_xpu")
    yield Column(["time", "us", *(figure(row.time_us) if row.ok else "FAILED" for row in rows)])
    if has_seeds:
        yield column("spread", "%", "spread", 100)
    yield column("p99", "us", "p99_us")
    yield column("busbw", "GB/s", "busbw_GBps")
    if has_faults:
        yield column("no faults", "us", "clean_time_us")
        yield Column(["", "slowdown", *(f"{row.slowdown:,.2f}x" if row.slowdown else "-" for row in rows)])


def _training_step(rows: list[Row]) -> Iterator[Column]:
    def column(heading: str, unit: str, key: str, scale: float = 1) -> Column:
        values = (getattr(row.llm, key) * scale if row.llm else None for row in rows)
        return Column([heading, unit, *map(figure, values)])

    if "param.dp" not in rows[0].sweep:
        yield column("", "dp", "dp")
    yield column("", "tokens/s", "tokens_per_s")
    yield column("compute", "ms", "compute_us", 1e-3)
    parts = {"uneven": "imbalance_us", "bubble": "bubble_us"}
    parts |= {kind.key: f"exposed_{kind.key}_us" for kind in Parallelism}
    for heading, key in parts.items():
        if any(row.llm and getattr(row.llm, key) for row in rows):
            yield column(heading, "ms", key, 1e-3)
    yield column("memory", "GiB", "memory_bytes", 2**-30)
    if any(row.llm and row.llm.fits is False for row in rows):
        words = {True: "yes", False: "no", None: "-"}
        yield _text("fits", [words[row.llm.fits if row.llm else None] for row in rows])


def _script_step(rows: list[Row]) -> Iterator[Column]:
    def column(heading: str, unit: str, key: str, scale: float = 1) -> Column:
        values = (getattr(row.script, key, None) for row in rows)
        return Column([heading, unit, *(figure(value and value * scale) for value in values)])

    yield column("", "steps", "steps")
    if any(row.script and row.script.median_step_us for row in rows):
        yield column("median step", "us", "median_step_us")
        yield column("waiting", "%", "waiting", 100)
    yield column("", "calls", "calls")
    yield column("in calls", "MiB", "calls_bytes", 2**-20)
    yield column("in calls", "us", "calls_us")
    yield column("in calls", "us a step", "calls_us_per_step")


def _congestion(rows: list[Row]) -> Iterator[Column]:
    column = _figures(rows)
    yield column("PFC", "pauses", "pauses")
    yield column("ECN", "marks", "marks")
    yield column("", "drops", "drops")
    if any(row.trims for row in rows):
        yield column("", "trims", "trims")
    yield column("deepest", "queue KiB", "peak_queue_bytes", 1 / 1024)


def _price(rows: list[Row]) -> Iterator[Column]:
    column = _figures(rows)
    yield column("power", "W", "watts")
    yield column("cost", "FRO links", "cost")
    yield column("W per", "GB/s", "watts_per_GBps")
    yield column("cost per", "GB/s", "cost_per_GBps")
    yield column("mJ per", "step", "joules_per_step", 1000)
    yield column("cost x us", "per step", "cost_us_per_step")
    if any(row.llm and row.xpus_cost is not None for row in rows):
        yield column("with xPUs", "per step", "cost_us_per_step_with_xpus")
    yield column("link failures", "a year", "failures_per_year")


def _notes(cases: list[RowPlan], rows: list[Row]) -> Iterator[str]:
    hits: dict[str, dict[str, list[str]]] = {}
    for case in cases:
        for fault in case.run.topology.faults:
            if fault.all_channels:
                what = _hit(fault, case.run.topology.wiring)
                hits.setdefault(str(fault), {}).setdefault(what, []).append(case.topology)
    for name, places in hits.items():
        yield f"{name} hits " + "; ".join(f"{what} on {_listed(where)}" for what, where in places.items())
    fabrics_by_caveat: dict[str, list[str]] = {}
    for row in rows:
        for caveat in row.caveats:
            if not caveat.startswith(NOT_VERIFIED):
                fabrics_by_caveat.setdefault(caveat, []).append(row.topology)
    for caveat, fabrics in fabrics_by_caveat.items():
        yield f"{_listed(fabrics)}: {caveat}"
    if unpriced := [row.topology for row in rows if row.unpriced_cables]:
        yield f"{_listed(unpriced)}: cables without optics have no price; set links.optics"
    if partly := [row.topology for row in rows if row.share < 1]:
        yield (
            f"{_listed(partly)}: the job uses some xPUs. Power, cost and failures are the whole fabric's; "
            "the figures per GB/s and per step charge the job for its share of the xPUs"
        )


def _hit(fault: Fault, wiring: Wiring) -> str:
    """One pattern can mean different things on different shapes."""
    links = {cable_of(channel) for channel in fault.channels}
    inner = len([link for link in links if wiring.is_inner(link)])
    counts = {"cable": len(links) - inner, "on-chip link": inner}
    counts["host link"] = len(set(map(wiring.nic_at, fault.host_channels)))
    return " and ".join(count(number, noun) for noun, number in counts.items() if number)


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _errors(rows: list[Row], seeds: range) -> Iterator[str]:
    for row in rows:
        if error := row.error:
            where = label_of(row.topology, row.sweep)
            if len(seeds) > 1:
                where += f" with {error.failed_seeds} of {len(seeds)} seeds, first {error.seed}"
            yield f"FAILED {where}: {error.type}: {error.message}"
