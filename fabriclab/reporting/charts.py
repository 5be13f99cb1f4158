"""Axes, and the frame that every chart is drawn in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from fabriclab.reporting.markup import COLOURS, Child, legend, tag

# These are in the units of an SVG's view box. The plot lies between LEFT and RIGHT, below TOP.
WIDTH = 1000
LEFT = 92
RIGHT = 970
TOP = 24
BELOW = 24
Point = tuple[float, float]
_GRID_COLOUR = "#e4e7eb"
# Keeps a rounding error from adding a tick or losing one.
_EPSILON = 1e-9
_MOST_LOG_TICKS = 10
_LONGEST_LABEL = 48
_LETTER_WIDTH = 6.6


@dataclass
class Axis:
    low: float
    high: float
    ticks: list[float]
    # Gives the label of a tick.
    words: Callable[[float], str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis it is, from 0 to 1."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear(
    most: float, words: Callable[[float], str], *, ticks: int = 3, base: int = 10, exact: bool = False
) -> Axis:
    """An axis from 0, in at most `ticks` round steps. It ends at `most` if `exact`, and else at a tick."""
    most = most or 1
    unit = base ** math.floor(math.log(most / ticks, base))
    factors = (1, 2, 5, 10) if base == 10 else (1, 2)
    step = next(unit * factor for factor in factors if unit * factor * ticks >= most * 0.999)
    high = most if exact else math.ceil(most / step) * step
    steps = int(high / step + _EPSILON)
    return Axis(0, high, [step * number for number in range(steps + 1)], words)


def logarithmic(values: Sequence[float], words: Callable[[float], str], base: int) -> Axis:
    """An axis between the powers of `base` that enclose the values."""
    powers = [math.log(each, base) for each in values if each > 0] or [0]
    first = math.floor(min(powers) + _EPSILON)
    last = max(math.ceil(max(powers) - _EPSILON), first + 1)
    stride = math.ceil((last - first) / _MOST_LOG_TICKS)
    ticks = [float(base) ** power for power in range(first, last + 1, stride)]
    # One or two decades would have too few ticks, so they get those at 2 and 5 too.
    if base == 10 and last - first <= 2:
        ticks = [tick * factor for tick in ticks[:-1] for factor in (1, 2, 5)] + ticks[-1:]
    return Axis(float(base) ** first, float(base) ** last, ticks, words, is_log=True)


def plain(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def path_of(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


@dataclass
class Chart:
    heading: str
    x_axis: Axis
    # None for a chart of rows, which places and labels them itself.
    y_axis: Axis | None
    height: float
    left: float = LEFT

    def x(self, value: float) -> float:
        return self.left + (RIGHT - self.left) * self.x_axis.share(value)

    def y(self, value: float) -> float:
        assert self.y_axis
        return TOP + self.height * (1 - self.y_axis.share(value))

    def drawn(self, *content: Child | Iterable[Child]) -> Element:
        box = f"0 0 {WIDTH} {TOP + self.height + BELOW:.0f}"
        heading = tag("text", self.heading, x=self.left, y=TOP - 9, class_="heading")
        return tag("svg", self._grid(), heading, *content, viewBox=box, role="img", aria_label=self.heading)

    def _grid(self) -> Iterator[Element]:
        bottom = TOP + self.height
        for tick in self.x_axis.ticks:
            yield tag("path", d=f"M{self.x(tick):.1f} {TOP}V{bottom + 4}", stroke=_GRID_COLOUR)
            yield tag("text", self.x_axis.words(tick), x=self.x(tick), y=bottom + 16, text_anchor="middle")
        if self.y_axis:
            for tick in self.y_axis.ticks:
                yield tag("path", d=f"M{self.left - 4} {self.y(tick):.1f}H{RIGHT}", stroke=_GRID_COLOUR)
                yield self.label(self.y_axis.words(tick), self.y(tick))

    def label(self, text: str, y: float) -> Element:
        return tag("text", text, x=self.left - 8, y=y + 4, text_anchor="end")


def chart_of_rows(
    heading: str, x_axis: Axis, labels: list[str], row_height: float
) -> tuple[Chart, list[Element]]:
    """A chart with a row for each label, and the labels as its first marks."""
    shown = [label[-_LONGEST_LABEL:] for label in labels]
    labels_width = 24 + _LETTER_WIDTH * max(map(len, shown))
    chart = Chart(heading, x_axis, y_axis=None, height=row_height * len(shown), left=labels_width)
    return chart, [
        chart.label(label, TOP + (number + 0.5) * row_height) for number, label in enumerate(shown)
    ]


def lines(chart: Chart, series: dict[str, list[Point]]) -> Iterator[Element]:
    marks = []
    for number, (name, points) in enumerate(series.items()):
        colour = COLOURS[number % len(COLOURS)]
        placed = [(chart.x(x), chart.y(y)) for x, y in points]
        if placed:
            marks.append(tag("path", d=path_of(placed), stroke=colour, stroke_width=2, fill="none"))
        for x, y in points:
            tip = tag("title", f"{name}: {plain(y)} at {chart.x_axis.words(x)}")
            marks.append(tag("circle", tip, cx=chart.x(x), cy=chart.y(y), r=3, fill=colour))
    yield chart.drawn(marks)
    yield legend((COLOURS[number % len(COLOURS)], name) for number, name in enumerate(series))
