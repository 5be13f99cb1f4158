"""A run in the JSON of Chrome's trace events, which Perfetto opens."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from fabriclab.core.units import NS, US
from fabriclab.model.addresses import NetworkId
from fabriclab.reporting.subject import Span, Subject

# A file that starts with this is one of ours, and so may be overwritten.
TRACE_START = '{"otherData":{"generator":"fabriclab","version":1},'
# Perfetto groups tracks by process. These are the process ids of the groups.
_EVENTS = 1
_RANKS = 2
_LINKS = {NetworkId.SCALE_OUT: 3, NetworkId.SCALE_UP: 4}
_FIRST_RANK_TID = 10

_RATE = "Gb/s"
# The counters that a port's series has for each slot, in its order.
_UNITS = _RATE, "queue bytes", "frames harmed"

Event = dict[str, Any]


class _Slice(NamedTuple):
    name: str
    start: int
    end: int


def trace_of(subject: Subject) -> str:
    plan = subject.observation.plan
    groups = [(_EVENTS, "faults and the manager"), (_RANKS, "ranks")]
    groups += [(_LINKS[each], f"{each.title} links" if plan.scale_up else "links") for each in plan.networks]
    names = [_named("process_name", pid, 0, name) for pid, name in groups]
    events = itertools.chain(names, _faults_and_news(subject), _ranks(subject), _links(subject))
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


def _faults_and_news(subject: Subject) -> Iterator[Event]:
    news = [(each.time, each.event, each.what) for each in subject.observation.news]
    for tid, (name, events) in enumerate((("faults", subject.faults), ("manager", news)), 1):
        yield _named("thread_name", _EVENTS, tid, name)
        yield from (_instant(_EVENTS, tid, time, f"{event}: {what}", what) for time, event, what in events)


def _in_tracks(spans: Iterable[Span], last: int) -> list[list[_Slice]]:
    """Slices of one track must nest, so calls that overlap go to further tracks."""
    tracks: list[list[_Slice]] = [[]]
    for span in sorted(spans, key=lambda each: each.start):
        track = next((each for each in tracks if not each or each[-1].end <= span.start), None)
        if track is None:
            track = []
            tracks.append(track)
        end = max(span.start, last) if span.end is None else span.end
        track.append(_Slice(span.name, span.start, end))
    return tracks


def _ranks(subject: Subject) -> Iterator[Event]:
    tids = itertools.count(_FIRST_RANK_TID)
    for xpu, calls in subject.shown_spans.items():
        rank = subject.ranks.get(xpu)
        title = f"{subject.rank_name(xpu)} on {xpu}" if rank else xpu
        last = subject.end_of(xpu)
        first, *overlapping = _in_tracks(calls, last)
        own_tid = next(tids)
        yield from _track(own_tid, title, first)
        if rank and rank.error:
            yield _instant(_RANKS, own_tid, last, rank.error.type, rank.error.message)
        for slices in overlapping:
            yield from _track(next(tids), f"{title}, overlapping", slices)
        steps = [_Slice("step", start, end) for life in subject.view.lives[xpu] for start, end in life.steps]
        if steps:
            yield from _track(next(tids), f"{title}, steps", steps)


def _track(tid: int, title: str, slices: list[_Slice]) -> Iterator[Event]:
    yield _named("thread_name", _RANKS, tid, title)
    for each in slices:
        yield _slice(tid, each.name, each.start, each.end)


def _links(subject: Subject) -> Iterator[Event]:
    """A counter for each direction's rate, and one for its queue and its losses if it had any."""
    if not subject.has_frames:
        return
    view = subject.view
    interval = subject.series[0].interval if subject.series else 1
    tracks: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    for series in subject.series:
        for channel, slots in series.ports.items():
            for slot, figures in slots.items():
                for unit, figure in zip(_UNITS, figures, strict=True):
                    if figure:
                        tracks[channel, unit][slot] += figure
    # Every direction shows its rate, even if it sent nothing.
    rates = {(channel, _RATE) for channel in range(len(view.ports))}
    for channel, unit in sorted(rates.union(tracks)):
        # One of several parallel cables has its index after a colon.
        _, colon, index = view.cable_name(channel).partition(":")
        name = view.direction(channel) + colon + index
        pid = _LINKS[view.plan.network_of_cable(view.cable(channel))]
        yield from _counter(pid, name, unit, tracks[channel, unit], interval)


def _counter(pid: int, name: str, unit: str, by_slot: Counter[int], interval: int) -> Iterator[Event]:
    """An event wherever the value changes, which can be in a slot that has a figure or in the next."""
    # A bit in each nanosecond is a Gb/s.
    scale = 8 * NS / interval if unit == _RATE else 1
    before = None
    for slot in sorted({0, *by_slot, *(slot + 1 for slot in by_slot)}):
        value = round(by_slot[slot] * scale, 3)
        if value != before:
            yield {"ph": "C", "pid": pid, "ts": slot * interval / US, "name": name, "args": {unit: value}}
        before = value
