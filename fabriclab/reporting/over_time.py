"""The charts that share the axis of virtual time: the fabric's past, and each rank's."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from fabriclab.core.units import SECOND, US, format_rate, format_size, format_time
from fabriclab.model.addresses import NetworkId
from fabriclab.reporting.charts import RIGHT, TOP, Axis, Chart, Point, linear, path_of, plain
from fabriclab.reporting.markup import COLOURS, FAINT, FAULT_COLOUR, legend, note, tag
from fabriclab.reporting.subject import Span, Subject

_MOST_LABELS = 3
_LONGEST_LABEL = 44
_LETTER_WIDTH = 6.5
_ROW_HEIGHT = 16
_MOST_HEIGHT = 384
_AREA_HEIGHT = 96
# A bar of fewer pixels than this is merged with the one that it touches, to keep the page small.
_THIN_BAR = 4
_BETWEEN_CALLS = "between calls"


@dataclass
class _Bar:
    left: int
    right: int


def _time_axis(subject: Subject) -> Axis:
    return linear(
        max(subject.observation.time, US),
        lambda time: format_time(time) if time else "0",
        ticks=10,
        exact=True,
    )


def _fault_marks(subject: Subject, chart: Chart, *, labelled: bool = False) -> Iterator[Element]:
    """A line where each fault began, and a band until it was over."""
    # The x at which each fault that is not over yet began, and the first fault to begin at each x.
    began: dict[str, int] = {}
    starts: dict[int, str] = {}
    bands = set()
    for time, event, what in subject.faults:
        x = round(chart.x(time))
        if event == "fault":
            began[what] = x
            starts.setdefault(x, what)
        elif what in began:
            bands.add((began.pop(what), x))
    shape = "".join(f"M{start} {TOP}H{end}v{chart.height:.0f}H{start}z" for start, end in sorted(bands))
    if shape:
        yield tag("path", d=shape, fill=FAULT_COLOUR, opacity="0.08")
    named: list[str] = []
    for x, what in starts.items():
        line = f"M{x} {TOP}v{chart.height:.0f}"
        yield tag(
            "path", tag("title", what), d=line, stroke=FAULT_COLOUR, stroke_dasharray="4 3", class_="onset"
        )
        if labelled and what not in named and len(named) < _MOST_LABELS:
            named.append(what)
            text = what[:_LONGEST_LABEL]
            y = TOP - 2 + 14 * len(named)
            if x + _LETTER_WIDTH * len(text) < RIGHT:
                yield tag("text", text, x=x + 4, y=y, text_anchor="start", class_="fault")
            else:
                yield tag("text", text, x=x - 4, y=y, text_anchor="end", class_="fault")


def totals(subject: Subject, network: NetworkId) -> dict[str, Counter[int]]:
    """One network's figures in each slot of time."""
    view = subject.view
    sent = Counter[int]()
    queued = Counter[int]()
    harmed = Counter[int]()
    resent = Counter[int]()
    for series in subject.series_in(network):
        resent.update(series.retransmitted)
        for channel, slots in series.ports.items():
            is_from_nic = view.is_nic(view.sender(channel))
            for slot, (size, peak, frames) in slots.items():
                if is_from_nic:
                    sent[slot] += size
                queued[slot] = max(queued[slot], peak)
                harmed[slot] += frames
    return {"sent": sent, "queued": queued, "harmed": harmed, "resent": resent}


def fabric_charts(subject: Subject) -> Iterator[Element]:
    if not subject.has_frames:
        yield note("Flows have no queues and no retransmits, and their rates are not kept over time.")
        return
    if not subject.series:
        yield note("The devices' counts were lost with their workers.")
        return
    interval = subject.series[0].interval
    plan = subject.observation.plan
    # Each network has charts of its own, since one is often many times as fast as the other.
    by_network = {
        f", {network.title}" if plan.scale_up else "": totals(subject, network) for network in plan.networks
    }
    for number, (which, by_slot) in enumerate(by_network.items()):
        rates = {slot: size * 8 * SECOND / interval for slot, size in by_slot["sent"].items()}
        heading = f"Throughput{which}: what all NICs send"
        yield _area_chart(subject, heading, [rates], format_rate, names_faults=number == 0)
    for which, by_slot in by_network.items():
        heading = f"Queue depth{which}: the fullest in any switch"
        yield _area_chart(subject, heading, [by_slot["queued"]], format_size, is_in_bytes=True)
    for which, by_slot in by_network.items():
        heading = f"Retransmits{which}: frames in each {format_time(interval)}"
        yield _area_chart(subject, heading, [by_slot["resent"], by_slot["harmed"]], plain)
    meanings = "retransmitted", "lost or damaged on a lit cable, dropped or trimmed"
    yield legend([*zip(COLOURS, meanings, strict=False), (FAULT_COLOUR, "a fault begins")])


def _area_chart(
    subject: Subject,
    heading: str,
    series: list[Mapping[int, float]],
    words: Callable[[float], str],
    *,
    is_in_bytes: bool = False,
    names_faults: bool = False,
) -> Element:
    """Each series has a figure for each slot of time, and is drawn as steps."""
    interval = subject.series[0].interval
    x_axis = _time_axis(subject)
    slots = range(math.ceil(x_axis.high / interval))
    most = max(each.get(slot, 0) for each in series for slot in slots)

    def label(value: float) -> str:
        return words(value) if value else "0"

    # The axis has a least height, so that its ticks are whole numbers.
    y_axis = linear(max(most, 4096), label, base=2) if is_in_bytes else linear(max(most, 3), label)
    chart = Chart(heading, x_axis, y_axis, _AREA_HEIGHT)
    areas = []
    for colour, each in zip(COLOURS, series, strict=False):
        points: list[Point] = [(0, 0)]
        for slot in slots:
            figure = each.get(slot, 0)
            points += [(slot * interval, figure), ((slot + 1) * interval, figure)]
        points.append((x_axis.high, 0))
        shape = path_of((chart.x(x), chart.y(y)) for x, y in points)
        areas.append(tag("path", d=shape, stroke=colour, fill=colour, fill_opacity="0.25"))
    return chart.drawn(areas, _fault_marks(subject, chart, labelled=names_faults))


def rank_chart(subject: Subject) -> Iterator[Element]:
    """A row for each rank, with a bar for each of its calls."""
    spans = subject.shown_spans
    heading = "Each rank's calls"
    if not subject.has_frames:
        heading = "Each job's steps, at its first rank, and any puts"
        spans = {xpu: subject.steps_of(xpu) + puts for xpu, puts in spans.items()}
    if len(spans) < len(subject.spans):
        heading += f" ({len(spans):,} of {len(subject.spans):,} ranks)"
    row_height = min(_ROW_HEIGHT, _MOST_HEIGHT / max(1, len(spans)))
    chart = Chart(heading, _time_axis(subject), y_axis=None, height=row_height * len(spans))
    label_every = math.ceil(_ROW_HEIGHT / row_height)
    # By the call's name, and then by the y of the row.
    bars: dict[str, dict[float, list[_Bar]]] = {_BETWEEN_CALLS: {}}
    marks = []
    for number, (xpu, calls) in enumerate(spans.items()):
        y = TOP + (number + 0.5) * row_height
        rank = subject.ranks.get(xpu)
        last = subject.end_of(xpu)
        # The calls are drawn over one bar that covers the rank's whole life.
        for call in [Span(_BETWEEN_CALLS, 0, last), *sorted(calls, key=lambda each: each.start)]:
            end = last if call.end is None else call.end
            row = bars.setdefault(call.name, {}).setdefault(y, [])
            _add_bar(row, left=round(chart.x(call.start)), right=round(chart.x(end)))
        if number % label_every == 0:
            marks.append(chart.label(xpu, y))
        if rank and rank.error:
            tip = tag("title", f"{subject.rank_name(xpu)}: {rank.error.type}")
            radius = max(1.5, row_height / 3)
            marks.append(tag("circle", tip, cx=chart.x(last), cy=y, r=radius, fill=FAULT_COLOUR))
    colours = dict(zip(bars, itertools.chain([FAINT], itertools.cycle(COLOURS)), strict=False))
    thickness = row_height * 0.75 if row_height > 3 else row_height
    paths = []
    for name, rows in bars.items():
        shape = "".join(f"M{bar.left} {y:.2f}H{bar.right}" for y, row in rows.items() for bar in row)
        paths.append(
            tag("path", tag("title", name), d=shape, stroke=colours[name], stroke_width=f"{thickness:.2f}")
        )
    yield chart.drawn(paths, marks, _fault_marks(subject, chart))
    meanings = [(colour, name) for name, colour in colours.items()]
    yield legend([*meanings, (FAULT_COLOUR, "ended with an error")])


def _add_bar(row: list[_Bar], left: int, right: int) -> None:
    if row and left <= row[-1].right and right - left < _THIN_BAR:
        row[-1].right = max(row[-1].right, right)
        return
    bar = _Bar(left, max(right, left + 1))
    # A gap of one pixel shows where one call ends and the next begins.
    if row and left == row[-1].right:
        bar.left += 1
    row.append(bar)
