"""The plot of `availability`."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from fabriclab.orchestrator.experiments.availability.rows import Row
from fabriclab.reporting.charts import TOP, Chart, chart_of_rows, linear, path_of, plain
from fabriclab.reporting.markup import COLOURS, legend, note, page, tag

_BAR_HEIGHT = 26
_PLOT_HEIGHT = 240
# More lines than this for each row would hide one another.
_MOST_CURVES = 16


def availability_page(rows: list[Row], days: float, title: str, notes: list[str]) -> str:
    return page(
        "availability",
        title,
        _goodput(rows),
        _stacked(rows, "Hours lost, by cause", [each.lost for each in rows]),
        _stacked(
            rows,
            "Hours that each kind of failure cost, which leaves out checkpoints",
            [each.lost_by_failure for each in rows],
        ),
        _over_time(rows, days),
        map(note, notes),
    )


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _middle(number: int) -> float:
    return TOP + (number + 0.5) * _BAR_HEIGHT


def _bar(chart: Chart, number: int, start: float, end: float, colour: str, tip: str) -> Element:
    line = f"M{chart.x(start):.1f} {_middle(number)}H{chart.x(end):.1f}"
    return tag("path", tag("title", tip), d=line, stroke=colour, stroke_width=_BAR_HEIGHT - 6)


def _tokens(row: Row) -> str:
    return "" if row.tokens_per_s is None else f", {row.tokens_per_s:,.0f} tokens/s"


def _goodput(rows: list[Row]) -> Element:
    labels = [f"{each.label}: {each.goodput:.1%}{_tokens(each)}" for each in rows]
    x_axis = linear(1, lambda share: f"{share:.0%}", ticks=10)
    chart, marks = chart_of_rows("Goodput, with a dot for each seed", x_axis, labels, _BAR_HEIGHT)
    for number, row in enumerate(rows):
        marks.append(_bar(chart, number, 0, row.goodput, _colour(number), f"{row.goodput:.1%}"))
        for run in row.by_seed:
            tip = tag("title", f"seed {run.seed}: {run.goodput:.1%}")
            place = {"cx": chart.x(run.goodput), "cy": _middle(number)}
            marks.append(tag("circle", tip, r=3, fill="#fff", stroke="#1c2128", **place))
    return chart.drawn(marks)


def _stacked(rows: list[Row], heading: str, hours: list[dict[str, float]]) -> Iterator[Element]:
    totals = [sum(each.values()) for each in hours]
    if not any(totals):
        return
    labels = [f"{row.label}: {total:,.1f} h" for row, total in zip(rows, totals, strict=True)]
    chart, marks = chart_of_rows(heading, linear(max(totals), plain, ticks=8), labels, _BAR_HEIGHT)
    colours = {key: _colour(number) for number, key in enumerate(hours[0])}
    for number, parts in enumerate(hours):
        start = 0.0
        for key, part in parts.items():
            marks.append(_bar(chart, number, start, start + part, colours[key], f"{key}: {part:,.1f} h"))
            start += part
    yield chart.drawn(marks)
    yield legend(
        (colour, key.replace("_", " ")) for key, colour in colours.items() if any(each[key] for each in hours)
    )


def _over_time(rows: list[Row], days: float) -> Iterator[Element]:
    curves = [(number, run) for number, row in enumerate(rows) for run in row.by_seed[:_MOST_CURVES]]
    most = max(hours for _, run in curves for _, hours in run.curve)
    x_axis = linear(days, lambda day: f"day {plain(day)}", ticks=8, exact=True)
    chart = Chart(
        "Hours lost so far, with a line for each seed", x_axis, linear(most, plain, ticks=5), _PLOT_HEIGHT
    )
    yield chart.drawn(
        tag(
            "path",
            tag("title", f"{rows[number].label}, seed {run.seed}"),
            d=path_of((chart.x(day), chart.y(hours)) for day, hours in run.curve),
            stroke=_colour(number),
            stroke_width=1.5,
            opacity=0.8,
            fill="none",
        )
        for number, run in curves
    )
    yield legend((_colour(number), row.label) for number, row in enumerate(rows))
