"""The report of one run."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from fabriclab.core.units import US, format_size, format_time
from fabriclab.model.channels import reverse_of
from fabriclab.model.counters import total
from fabriclab.model.readings import LATENCY_BUCKETS
from fabriclab.orchestrator.diagnosis.rules import without_findings
from fabriclab.orchestrator.results.result import percentiles
from fabriclab.reporting.fabric_map import FabricMap
from fabriclab.reporting.markup import note, page, section, table, tag
from fabriclab.reporting.over_time import fabric_charts, rank_chart
from fabriclab.reporting.subject import Subject

_SHARES = 50, 95, 99, 100
_MOST_ERRORS = 4
_MOST_FINDINGS = 5
_MOST_EVENTS = 30
_MOST_LINKS = 8
_LONGEST_MESSAGE = 600


def run_page(subject: Subject) -> str:
    ending = subject.ending
    return page(
        "running" if ending is None else "ok" if ending.ok else "FAILED",
        subject.observation.job,
        _verdict(subject),
        section("Diagnosis", _diagnosis(subject)),
        section("Topology", FabricMap(subject).drawn()),
        section("Over virtual time", fabric_charts(subject), rank_chart(subject)),
        section("Latency", _latencies(subject)),
        section("Links", _links(subject)),
        _events(subject),
    )


def _verdict(subject: Subject) -> Iterator[Element]:
    ending = subject.ending
    lives = subject.observation.lives
    facts = [f"{format_time(subject.observation.time)} of virtual time" + " so far" * (ending is None)]
    if lives:
        counters = total(life.counters for life in lives)
        harmed = counters.lost + counters.corrupted + counters.congestion_drops + counters.trimmed
        facts.append(
            f"{counters.frame_hops:,} frame hops, {harmed:,} lost or harmed, "
            f"{counters.retransmitted:,} retransmitted"
        )
    if ending:
        facts.append(f"seed {ending.seed}, digest {ending.digest or 'unknown'}")
    yield tag("p", "; ".join(facts))
    # Folders of version 0.1.0 say "own" in place of the file's name.
    congestion = subject.observation.plan.congestion
    if congestion == "own" or congestion.endswith(".py"):
        file = "" if congestion == "own" else f", {congestion}"
        yield note(f"The topology brings a congestion controller of its own{file}.")
    if ending is None:
        return
    errors: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rank in ending.ranks:
        if rank.error:
            errors[rank.error.type, rank.error.message].append(subject.rank_name(rank.device))
    for (kind, message), (first, *more) in sorted(errors.items(), key=lambda each: each[0][0] == "Aborted")[
        :_MOST_ERRORS
    ]:
        yield tag(
            "p",
            tag("b", kind),
            f" on {first}" + f" and {len(more):,} more" * bool(more) + f": {message[:_LONGEST_MESSAGE]}",
        )
    yield from map(note, ending.warnings[:_MOST_ERRORS])
    if ending.burst != 1:
        yield note("Frames moved in bursts, so times are not exact.")


def _diagnosis(subject: Subject) -> Iterator[Element]:
    for each in subject.findings[:_MOST_FINDINGS]:
        what = tag("p", tag("b", f"{each.cause} at {each.where}"), f": {each.evidence}")
        yield tag("div", what, tag("p", f"What to do: {each.advice}"), class_="finding")
    if more := subject.findings[_MOST_FINDINGS:]:
        yield note(f"fabriclab diagnose lists {len(more):,} more.")
    if not subject.findings:
        yield tag("p", f"There is {without_findings(subject.observation)}.")


def _measured(name: str, times: Sequence[float]) -> list[str]:
    return [name, f"{len(times):,}", *map(format_time, percentiles(times, *_SHARES).values())]


def _bracketed(name: str, buckets: Counter[int]) -> list[str]:
    sums = list(itertools.accumulate(buckets[number] for number in range(LATENCY_BUCKETS)))
    places = [next(n for n, calls in enumerate(sums) if 100 * calls >= share * sums[-1]) for share in _SHARES]
    last = LATENCY_BUCKETS - 1
    edges = (f"{'over' if n == last else 'up to'} {format_time(2 ** min(n, last - 1) * US)}" for n in places)
    return [name, f"{sums[-1]:,}", *edges]


def _latencies(subject: Subject) -> Iterator[Element]:
    jobs = subject.ending.jobs if subject.ending else []
    rows = []
    for job in (each for each in jobs if each.steps_us):
        rows.append(
            _measured("steps" + f" of {job.name}" * (len(jobs) > 1), [step * US for step in job.steps_us])
        )
    times: dict[str, list[float]] = defaultdict(list)
    buckets: dict[str, Counter[int]] = defaultdict(Counter)
    for name, start, end in itertools.chain(*subject.spans.values()):
        times[name] += [] if end is None else [end - start]
    for rank in filter(None, (life.reading.rank for life in subject.observation.lives)):
        for name, latencies in rank.latencies.items():
            buckets[name].update(dict(enumerate(latencies.buckets)))
    cut = [name for name in buckets if buckets[name].total() > len(times[name])]
    rows += [_measured(name, each) for name, each in times.items() if each and name not in cut]
    rows += [_bracketed(name, buckets[name]) for name in cut]
    yield (
        table(["", "count", "p50", "p95", "p99", "slowest"], rows)
        if rows
        else tag("p", "No step or call ended.")
    )
    if cut:
        yield note("Only each rank's first calls are drawn. All are counted, in buckets that double.")


def _links(subject: Subject) -> Iterator[Element]:
    view = subject.view

    def trouble(channel: int) -> tuple[float, ...]:
        port = view.ports[channel]
        harm = port.lost + port.damaged + port.dropped + port.trimmed
        return view.ports[reverse_of(channel)].outages, harm, subject.load(channel), port.peak_queue

    rows = []
    for channel in sorted(range(len(view.ports)), key=trouble, reverse=True)[:_MOST_LINKS]:
        port = view.ports[channel]
        counts = (
            port.lost + port.damaged,
            port.dropped + port.trimmed,
            port.pauses_sent,
            view.ports[reverse_of(channel)].outages,
        )
        figures = f"{subject.load(channel):.0%}", format_size(port.sent_bytes), format_size(port.peak_queue)
        rows.append([view.direction(channel), *figures, *(f"{each:,}" for each in counts)])
    yield table(
        ["", "load", "sent", "peak queue", "lost or damaged", "dropped or trimmed", "pauses", "outages"], rows
    )
    yield note(f"{len(rows)} of {len(view.ports):,} directions: the most troubled, and then the busiest.")


def _events(subject: Subject) -> Element | None:
    news = [(each.time, each.event, each.what) for each in subject.observation.news]
    events = sorted(subject.faults + news, key=lambda each: each[0])
    rows = ([format_time(time), event, what] for time, event, what in events[:_MOST_EVENTS])
    more = (
        note(f"And {len(events) - _MOST_EVENTS:,} more; the trace has them all.")
        if events[_MOST_EVENTS:]
        else None
    )
    return (
        section("Faults and the manager's news", table(["time", "event", "what"], rows), more)
        if events
        else None
    )
