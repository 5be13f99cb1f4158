"""The charts that share the axis of virtual time: the fabric's past, and each rank's."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from xml.etree.ElementTree import Element

from fabriclab.core.units import SECOND, US, format_rate, format_size, format_time
from fabriclab.reporting.charts import RIGHT, TOP, Axis, Chart, linear, path_of, plain
from fabriclab.reporting.markup import COLOURS, FAINT, FAULT_COLOUR, legend, note, tag
from fabriclab.reporting.subject import Subject

_MOST_LABELS = 3
_LONGEST_LABEL = 44
_LETTER_WIDTH = 6.5
_ROW_HEIGHT = 16
_MOST_HEIGHT = 384


def _time_axis(subject: Subject) -> Axis:
    return linear(
        max(subject.observation.time, US),
        lambda time: format_time(time) if time else "0",
        ticks=10,
        exact=True,
    )


def _fault_marks(subject: Subject, chart: Chart, *, labelled: bool = False) -> Iterator[Element]:
    """A line where each began, and a band until it was over."""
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
            fits = x + _LETTER_WIDTH * len(text) < RIGHT
            place = {"x": x + (4 if fits else -4), "y": TOP - 2 + 14 * len(named)}
            yield tag("text", text, **place, text_anchor="start" if fits else "end", class_="fault")


def totals(subject: Subject) -> dict[str, Counter[int]]:
    """By slot, for the whole fabric."""
    sent, queued, harmed, resent = (Counter[int]() for _ in range(4))
    for series in subject.series:
        resent.update(series.retransmitted)
        for channel, slots in series.ports.items():
            is_from_nic = subject.view.is_nic(subject.view.sender(channel))
            for slot, (size, peak, frames) in slots.items():
                sent[slot] += size * is_from_nic
                queued[slot] = max(queued[slot], peak)
                harmed[slot] += frames
    return {"sent": sent, "queued": queued, "harmed": harmed, "resent": resent}


def fabric_charts(subject: Subject) -> Iterator[Element]:
    if not subject.series:
        yield note("The devices' counts were lost with their workers.")
        return
    interval = subject.series[0].interval
    across = _time_axis(subject)
    by_slot = totals(subject)
    slots = range(math.ceil(across.high / interval))

    def drawn(
        heading: str, words: Callable[[float], str], *series: Mapping[int, float], base: int = 10
    ) -> Element:
        most = max(each.get(slot, 0) for each in series for slot in slots)
        up = linear(
            max(most, 3 if base == 10 else 4096), lambda value: words(value) if value else "0", base=base
        )
        chart = Chart(heading, across, up, 96)
        areas = []
        for colour, each in zip(COLOURS, series, strict=False):
            edges = ((slot + end) * interval for slot in slots for end in (0, 1))
            heights = (each.get(slot, 0) for slot in slots for _ in (0, 1))
            points = [(0, 0), *zip(edges, heights, strict=True), (across.high, 0)]
            shape = path_of((chart.x(x), chart.y(y)) for x, y in points)
            areas.append(tag("path", d=shape, stroke=colour, fill=colour, fill_opacity="0.25"))
        return chart.drawn(areas, _fault_marks(subject, chart, labelled=words is format_rate))

    rates = {slot: size * 8 * SECOND / interval for slot, size in by_slot["sent"].items()}
    yield drawn("Throughput: what all NICs send", format_rate, rates)
    yield drawn("Queue depth: the fullest in any switch", format_size, by_slot["queued"], base=2)
    yield drawn(
        f"Retransmits: frames in each {format_time(interval)}", plain, by_slot["resent"], by_slot["harmed"]
    )
    meanings = "retransmitted", "lost or damaged on a lit cable, dropped or trimmed"
    yield legend([*zip(COLOURS, meanings, strict=False), (FAULT_COLOUR, "a fault begins")])


def rank_chart(subject: Subject) -> Iterator[Element]:
    spans = subject.spans
    end = subject.observation.time
    row = min(_ROW_HEIGHT, _MOST_HEIGHT / max(1, len(spans)))
    chart = Chart("Each rank's calls", _time_axis(subject), None, row * len(spans))
    thickness = row * 0.75 if row > 3 else row
    every = math.ceil(_ROW_HEIGHT / row)
    # By call and row: from which pixel to which. Thin ones that touch are one, to keep the page small.
    bars: dict[str, dict[float, list[list[int]]]] = {"between calls": {}}
    marks = []
    for number, (xpu, calls) in enumerate(spans.items()):
        y = TOP + (number + 0.5) * row
        rank = subject.ranks.get(xpu)
        last = round(rank.time_us * US) if rank else end
        for name, start, stop in [("between calls", 0, last), *sorted(calls, key=lambda each: each[1])]:
            own = bars.setdefault(name, defaultdict(list)).setdefault(y, [])
            left = round(chart.x(start))
            right = round(chart.x(last if stop is None else stop))
            if own and left <= own[-1][1] and right - left < 4:
                own[-1][1] = max(own[-1][1], right)
            else:
                own.append([left + (bool(own) and left == own[-1][1]), max(right, left + 1)])
        if number % every == 0:
            marks.append(chart.label(xpu, y))
        if rank and rank.error:
            tip = tag("title", f"{subject.rank_name(xpu)}: {rank.error.type}")
            marks.append(tag("circle", tip, cx=chart.x(last), cy=y, r=max(1.5, row / 3), fill=FAULT_COLOUR))
    colours = dict(zip(bars, (FAINT, *COLOURS * len(bars)), strict=False))
    paths = (
        tag(
            "path",
            tag("title", name),
            d="".join(f"M{a} {y:.2f}H{b}" for y, own in rows.items() for a, b in own),
            stroke=colours[name],
            stroke_width=f"{thickness:.2f}",
        )
        for name, rows in bars.items()
    )
    yield chart.drawn(paths, marks, _fault_marks(subject, chart))
    yield legend(
        [*((colour, name) for name, colour in colours.items()), (FAULT_COLOUR, "ended with an error")]
    )
