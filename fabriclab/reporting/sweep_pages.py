"""The plots of `bench` and `compare`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import msgspec

from fabriclab.core.units import format_size
from fabriclab.orchestrator.experiments.compare.trials import label_of
from fabriclab.orchestrator.records.folder import BENCH, COMPARE, read_document
from fabriclab.reporting.charts import TOP, Chart, Point, chart_of_rows, linear, lines, logarithmic, plain
from fabriclab.reporting.markup import COLOURS, FAULT_COLOUR, note, page, section, table, tag
from fabriclab.reporting.subject import Figure

_BAR_HEIGHT = 22
_PLOT_HEIGHT = 240
_BENCH_COLUMNS = (
    "size",
    "type",
    "op",
    "algorithm",
    "time, us",
    "p99, us",
    "algbw, GB/s",
    "busbw, GB/s",
    "wrong",
)


class _BenchRow(msgspec.Struct):
    size: Figure
    time_us: Figure
    p99_us: Figure
    algbw_GBps: Figure
    busbw_GBps: Figure
    wrong: int | None
    dtype: str | None = None
    op: str | None = None
    root: int | None = None
    algo: str | None = None


class _Bench(msgspec.Struct):
    ok: bool
    name: str
    topology: str
    ranks: int
    seed: int
    burst: int | str
    rows: list[_BenchRow]
    cut_short: bool = False
    fidelity: str = ""
    caveats: list[str] = []


class _TrainingStep(msgspec.Struct):
    tokens_per_s: Figure


class _SkippedRow(msgspec.Struct):
    topology: str
    sweep: dict[str, str]
    reason: str


class _ComparisonRow(msgspec.Struct):
    topology: str
    sweep: dict[str, str]
    time_us: Figure | None
    p99_us: Figure | None
    busbw_GBps: Figure | None
    slowdown: Figure | None
    watts: Figure | None
    cost: Figure | None
    watts_per_GBps: Figure | None
    cost_per_GBps: Figure | None
    error: dict[str, str | int] | None
    # A comparison of fabriclab 0.1.0 lacks these.
    pauses: Figure | None = None
    marks: Figure | None = None
    drops: Figure | None = None
    trims: Figure | None = None
    peak_queue_bytes: Figure | None = None
    caveats: list[str] = []
    cost_us_per_step_with_xpus: Figure | None = None
    llm: _TrainingStep | None = None

    @property
    def tokens_per_s(self) -> float | None:
        return self.llm.tokens_per_s if self.llm else None


class _Comparison(msgspec.Struct):
    ok: bool
    title: str
    rows: list[_ComparisonRow]
    cut_short: bool = False
    skipped: list[_SkippedRow] = []


def _verdict(sweep: _Bench | _Comparison) -> str:
    if sweep.cut_short:
        return "cut short"
    return "ok" if sweep.ok else "FAILED"


def bench_page(folder: Path) -> str:
    bench = read_document(folder, BENCH, _Bench)
    x_axis = logarithmic([row.size for row in bench.rows], format_size, 2)
    times: dict[str, list[Point]] = defaultdict(list)
    rates: dict[str, list[Point]] = defaultdict(list)
    for row in bench.rows:
        root = None if row.root is None else f"root {row.root}"
        name = " ".join(filter(None, (row.dtype, row.op, root))) or bench.name
        times[name].append((row.size, row.time_us))
        rates[name].append((row.size, row.busbw_GBps))
    time_axis = logarithmic([row.time_us for row in bench.rows], plain, 10)
    rate_axis = linear(max((row.busbw_GBps for row in bench.rows), default=0), plain, ticks=5)
    cells = (
        [
            format_size(row.size),
            row.dtype or "",
            row.op or "",
            row.algo or "",
            *map(plain, (row.time_us, row.p99_us, row.algbw_GBps, row.busbw_GBps)),
            "not checked" if row.wrong is None else str(row.wrong),
        ]
        for row in bench.rows
    )
    remark = f"Seed {bench.seed}; times are virtual"
    if bench.burst != 1:
        remark += ", and not exact, since frames moved in bursts"
    return page(
        _verdict(bench),
        f"{bench.name} on {bench.ranks:,} ranks of {bench.topology}",
        note(remark),
        (note(f"Fidelity {bench.fidelity}: {caveat}") for caveat in bench.caveats),
        lines(Chart("Bus bandwidth, GB/s", x_axis, rate_axis, _PLOT_HEIGHT), rates),
        lines(Chart("Time, us", x_axis, time_axis, _PLOT_HEIGHT), times),
        section("Figures", table(_BENCH_COLUMNS, cells)),
    )


def comparison_page(folder: Path) -> str:
    comparison = read_document(folder, COMPARE, _Comparison)
    headings = {
        "time_us": "Time, us",
        "tokens_per_s": "Tokens a second",
        "p99_us": "p99 of a step, us",
        "busbw_GBps": "Bus bandwidth, GB/s",
        "slowdown": "Slowdown under the faults",
        "pauses": "PFC pauses",
        "marks": "Frames marked with ECN",
        "drops": "Frames dropped at full queues",
        "trims": "Frames trimmed",
        "peak_queue_bytes": "The deepest queue, bytes",
        "watts": "Power, W",
        "cost": "Cost, in FRO links",
        "watts_per_GBps": "W for each GB/s",
        "cost_per_GBps": "Cost of each GB/s",
        "cost_us_per_step_with_xpus": "Cost of a step with its xPUs, FRO links x us",
    }
    errors = (
        tag(
            "p",
            tag("b", label_of(row.topology, row.sweep)),
            f": {row.error.get('type')}: {row.error.get('message')}",
        )
        for row in comparison.rows
        if row.error
    )
    charts = (chart for key, heading in headings.items() for chart in _bars(comparison.rows, key, heading))
    caveats = dict.fromkeys(
        f"{row.topology}: {'; '.join(row.caveats)}" for row in comparison.rows if row.caveats
    )
    skipped = (f"Skipped {label_of(each.topology, each.sweep)}: {each.reason}" for each in comparison.skipped)
    return page(_verdict(comparison), comparison.title, map(note, [*caveats, *skipped]), errors, charts)


def _bars(rows: list[_ComparisonRow], key: str, heading: str) -> Iterator[Element]:
    figures = [getattr(row, key) for row in rows]
    if not any(figures):
        return
    labels = [label_of(row.topology, row.sweep) for row in rows]
    fabrics = list(dict.fromkeys(row.topology for row in rows))
    x_axis = linear(1.1 * max(filter(None, figures)), plain, ticks=8)
    chart, marks = chart_of_rows(heading, x_axis, labels, _BAR_HEIGHT)
    for number, (row, figure) in enumerate(zip(rows, figures, strict=True)):
        y = TOP + (number + 0.5) * _BAR_HEIGHT
        end = chart.x(figure or 0)
        colour = FAULT_COLOUR if row.error else COLOURS[fabrics.index(row.topology) % len(COLOURS)]
        if figure is not None:
            words = plain(figure)
        elif row.error:
            words = "FAILED"
        else:
            words = "not known"
        marks.append(
            tag("path", d=f"M{chart.left:.1f} {y}H{end:.1f}", stroke=colour, stroke_width=_BAR_HEIGHT - 6)
        )
        marks.append(tag("text", words, x=end + 5, y=y + 4))
    yield chart.drawn(marks)
