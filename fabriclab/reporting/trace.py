"""A run in the JSON of Chrome's trace events, which Perfetto opens."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from fabriclab.core.units import NS, US
from fabriclab.reporting.subject import Span, Subject

# It also tells our own file from someone's.
TRACE_START = '{"otherData":{"generator":"fabriclab","version":1},'
_EVENTS = 1
_RANKS = 2
_LINKS = 3

Event = dict[str, Any]


def trace_of(subject: Subject) -> str:
    groups = ((_EVENTS, "faults and the manager"), (_RANKS, "ranks"), (_LINKS, "links"))
    names = [_named("process_name", pid, 0, name) for pid, name in groups]
    events = itertools.chain(names, _happenings(subject), _ranks(subject), _links(subject))
    lines = b",\n".join(map(msgspec.json.encode, events)).decode()
    return f'{TRACE_START}"displayTimeUnit":"ns","traceEvents":[\n{lines}\n]}}\n'


def _named(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _to_nanosecond(time: int) -> int:
    return (time + NS // 2) // NS * NS


def _slice(tid: int, name: str, start: int, end: int) -> Event:
    """Perfetto rounds a start and a duration to nanoseconds separately, and drops a slice that then overlaps
    the one before. With both ends rounded here, calls that follow each other still only touch.
    """
    start = _to_nanosecond(start)
    duration = _to_nanosecond(end) - start
    return {"ph": "X", "pid": _RANKS, "tid": tid, "ts": start / US, "dur": duration / US, "name": name}


def _instant(pid: int, tid: int, time: int, name: str, what: str) -> Event:
    return {
        "ph": "i",
        "s": "t",
        "pid": pid,
        "tid": tid,
        "ts": _to_nanosecond(time) / US,
        "name": name,
        "args": {"what": what},
    }


def _happenings(subject: Subject) -> Iterator[Event]:
    news = [(each.time, each.event, each.what) for each in subject.observation.news]
    for tid, (name, events) in enumerate((("faults", subject.faults), ("manager", news)), 1):
        yield _named("thread_name", _EVENTS, tid, name)
        yield from (_instant(_EVENTS, tid, time, f"{event}: {what}", what) for time, event, what in events)


def _in_lanes(spans: Iterable[Span], last: int) -> list[list[tuple[str, int, int]]]:
    """Slices of one track must nest, so calls that overlap go to further tracks."""
    lanes: list[list[tuple[str, int, int]]] = [[]]
    for name, start, end in sorted(spans, key=lambda each: each[1]):
        lane = next((each for each in lanes if not each or each[-1][2] <= start), None)
        if lane is None:
            lanes.append(lane := [])
        lane.append((name, start, max(start, last) if end is None else end))
    return lanes


def _ranks(subject: Subject) -> Iterator[Event]:
    tids = itertools.count(10)
    for xpu, calls in subject.spans.items():
        rank = subject.ranks.get(xpu)
        name = subject.rank_name(xpu)
        last, title = (
            (round(rank.time_us * US), f"{name} on {xpu}") if rank else (subject.observation.time, name)
        )
        steps = [("step", *span) for life in subject.view.lives[xpu] for span in life.steps]
        first, *more = _in_lanes(calls, last)
        tracks = [(title, first), *((f"{title}, overlapping", each) for each in more)]
        for number, (track, slices) in enumerate(tracks + [(f"{title}, steps", steps)] * bool(steps)):
            yield _named("thread_name", _RANKS, tid := next(tids), track)
            yield from (_slice(tid, *each) for each in slices)
            if rank and rank.error and not number:
                yield _instant(_RANKS, tid, last, rank.error.type, rank.error.message)


def _links(subject: Subject) -> Iterator[Event]:
    """A counter for each direction's rate, and one for its queue and its losses if it had any."""
    view = subject.view
    interval = subject.series[0].interval if subject.series else 1
    tracks: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    for series in subject.series:
        for channel, slots in series.ports.items():
            for slot, figures in slots.items():
                for unit, figure in zip(("Gb/s", "queue bytes", "frames harmed"), figures, strict=True):
                    if figure:
                        tracks[channel, unit][slot] += figure
    for channel, unit in sorted({*tracks, *((channel, "Gb/s") for channel in range(len(view.ports)))}):
        counts = tracks[channel, unit]
        scale = 8000 / interval if unit == "Gb/s" else 1
        before = None
        name = view.direction(channel) + "".join(view.cable_name(channel).partition(":")[1:])
        for slot in sorted({0, *counts, *(slot + 1 for slot in counts)}):
            if (value := round(counts[slot] * scale, 3)) != before:
                yield {
                    "ph": "C",
                    "pid": _LINKS,
                    "ts": slot * interval / US,
                    "name": name,
                    "args": {unit: value},
                }
            before = value
