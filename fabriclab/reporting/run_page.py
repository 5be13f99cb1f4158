"""The report of one run."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from fabriclab.core.errors import Aborted
from fabriclab.core.units import US, format_rate, format_size, format_time
from fabriclab.model.counters import total
from fabriclab.model.readings import LATENCY_BUCKETS
from fabriclab.model.schedule import TIMES_MEAN_NOTHING, Schedule
from fabriclab.orchestrator.diagnosis.host_links import readings_in
from fabriclab.orchestrator.diagnosis.rules import not_looked_for, without_findings
from fabriclab.orchestrator.results.result import percentiles
from fabriclab.orchestrator.results.ways import describe_detours, describe_networks
from fabriclab.reporting.fabric_map import FabricMap
from fabriclab.reporting.folded_map import FoldedMap, needs_folding
from fabriclab.reporting.markup import note, page, section, table, tag
from fabriclab.reporting.over_time import fabric_charts, rank_chart
from fabriclab.reporting.subject import Subject
from fabriclab.reporting.telemetry import fec_section, paths_section

_PERCENTILES = 50, 95, 99, 100
_MOST_ERRORS = 4
_MOST_FINDINGS = 5
_MOST_EVENTS = 30
_MOST_LINKS = 8
_LONGEST_MESSAGE = 600


def run_page(subject: Subject) -> str:
    fabric_map = FoldedMap if needs_folding(subject.observation.plan) else FabricMap
    return page(
        _verdict(subject),
        subject.observation.job,
        _summary(subject),
        section("Diagnosis", _diagnosis(subject)),
        _training_steps(subject),
        _trace_passes(subject),
        section("Topology", fabric_map(subject).drawn()),
        _tiers(subject),
        section("Over virtual time", fabric_charts(subject), rank_chart(subject)),
        section("Latency", _latencies(subject)),
        section("Links", _links(subject), _host_links(subject)),
        fec_section(subject),
        paths_section(subject),
        _events(subject),
    )


def _verdict(subject: Subject) -> str:
    if subject.ending is None:
        return "running"
    return "ok" if subject.ending.ok else "FAILED"


def _summary(subject: Subject) -> Iterator[Element]:
    ending = subject.ending
    lives = subject.observation.lives
    so_far = " so far" if ending is None else ""
    facts = [f"{format_time(subject.observation.time)} of virtual time{so_far}"]
    if lives and subject.has_frames:
        counters = total(life.counters for life in lives)
        harmed = counters.lost + counters.corrupted + counters.congestion_drops + counters.trimmed
        harmed += counters.giants
        facts.append(
            f"{counters.frame_hops:,} frame hops, {harmed:,} lost or harmed, "
            f"{counters.retransmitted:,} retransmitted"
        )
    if ending:
        facts.append(f"seed {ending.seed}, digest {ending.digest or 'unknown'}")
    yield tag("p", "; ".join(facts))
    if ending and ending.caveats:
        yield tag(
            "p", tag("b", f"Fidelity {subject.observation.fidelity}"), f": {'; '.join(ending.caveats)}."
        )
    if subject.observation.schedule is Schedule.HOSTILE:
        yield tag("p", tag("b", f"Schedule {Schedule.HOSTILE}"), f": {TIMES_MEAN_NOTHING}.")
    for ways in (describe_networks(subject.observation), describe_detours(subject.observation)):
        if ways and lives:
            yield tag("p", ways)
    # Folders of version 0.1.0 say "own" in place of the file's name.
    congestion = subject.observation.plan.congestion
    if congestion == "own" or congestion.endswith(".py"):
        file = "" if congestion == "own" else f", {congestion}"
        yield note(f"The topology brings a congestion controller of its own{file}.")
    if ending is None:
        return
    yield from _errors(subject)
    yield from map(note, ending.warnings[:_MOST_ERRORS])
    if ending.burst != 1:
        yield note("Frames moved in bursts, so times are not exact.")


def _errors(subject: Subject) -> Iterator[Element]:
    """A paragraph for each different error, with the ranks that had it."""
    ranks_by_error: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rank in subject.ending.ranks if subject.ending else []:
        if rank.error:
            ranks_by_error[rank.error.type, rank.error.message].append(subject.rank_name(rank.device))
    # Aborted comes last, since it only follows from another error.
    errors = sorted(ranks_by_error, key=lambda error: error[0] == Aborted.__name__)
    for kind, message in errors[:_MOST_ERRORS]:
        first, *others = ranks_by_error[kind, message]
        ranks = f"{first} and {len(others):,} more" if others else first
        yield tag("p", tag("b", kind), f" on {ranks}: {message[:_LONGEST_MESSAGE]}")


def _diagnosis(subject: Subject) -> Iterator[Element]:
    for each in subject.findings[:_MOST_FINDINGS]:
        what = tag("p", tag("b", f"{each.cause} at {each.where}"), f": {each.evidence}")
        yield tag("div", what, tag("p", f"What to do: {each.advice}"), class_="finding")
    if more := subject.findings[_MOST_FINDINGS:]:
        yield note(f"fabriclab diagnose lists {len(more):,} more.")
    if not subject.findings:
        yield tag("p", f"There is {without_findings(subject.observation)}.")
    if blind_spots := not_looked_for(subject.observation):
        yield note(f"Fidelity {subject.observation.fidelity}: {blind_spots}.")


def _training_steps(subject: Subject) -> Iterator[Element | None]:
    for job in subject.ending.jobs if subject.ending else []:
        if not (llm := job.llm):
            continue
        parts = [
            ("computing", llm.compute_us, ""),
            ("uneven stages", llm.imbalance_us, ""),
            ("the pipeline's bubble", llm.bubble_us, ""),
        ]
        parts += [
            (f"exposed {kind}", llm.exposed_us.get(kind, 0), format_size(sent))
            for kind, sent in llm.bytes.items()
            if sent
        ]
        rows = (
            [part, format_time(time_us * US), f"{time_us / (llm.step_us or 1):.1%}", sent]
            for part, time_us, sent in parts
        )
        yield section(
            "Training step",
            tag("p", f"{job.name}: {format_time(llm.step_us * US)}, {llm.tokens_per_s:,.0f} tokens a second"),
            table(["part", "time", "share", "sent by each xPU"], rows),
        )


def _trace_passes(subject: Subject) -> Iterator[Element | None]:
    for job in subject.ending.jobs if subject.ending else []:
        trace = job.trace
        # A trace that did not run to its end has no figures.
        if trace is None or trace.compute_us is None:
            continue
        parts = {
            "computing": trace.compute_us,
            "exposed communication": trace.exposed_communication_us,
            "the pipeline's bubble": trace.bubble_us,
        }
        times = ([part, format_time(time_us * US)] for part, time_us in parts.items() if time_us)
        calls = ([row.collective, f"{row.calls:,.0f}", format_size(row.bytes)] for row in trace.collectives)
        yield section(
            f"A pass of {trace.name}",
            table(["part", "time on the mean rank"], times),
            table(["collective", "calls of rank 0", "their sizes together"], calls),
        )


def _tiers(subject: Subject) -> Element | None:
    limit = subject.tiers.describe_limit()
    if limit is None:
        return None
    rows = (
        [
            tier.name,
            f"{len(tier.links):,}",
            format_size(tier.sent_bytes),
            f"{tier.mean_load:.0%}",
            f"{tier.busiest.load:.0%}",
            tier.busiest.direction if tier.sent_bytes else "",
        ]
        for tier in subject.tiers.all
    )
    return section(
        "Tiers",
        tag("p", tag("b", "Limit"), f": {limit}."),
        table(["tier", "links", "sent", "mean load", "highest load", "busiest link"], rows),
        note("A link's load is the share of the run for which its busier direction was sending."),
    )


def _row_from_times(name: str, times: Sequence[float]) -> list[str]:
    return [name, f"{len(times):,}", *map(format_time, percentiles(times, *_PERCENTILES).values())]


def _row_from_histogram(name: str, buckets: Counter[int]) -> list[str]:
    """A histogram only tells in which bucket each percentile lies."""
    cumulative = list(itertools.accumulate(buckets[number] for number in range(LATENCY_BUCKETS)))
    calls = cumulative[-1]
    row = [name, f"{calls:,}"]
    for percent in _PERCENTILES:
        bucket = next(number for number, so_far in enumerate(cumulative) if 100 * so_far >= percent * calls)
        row.append(_bucket_name(bucket))
    return row


def _bucket_name(bucket: int) -> str:
    if bucket == LATENCY_BUCKETS - 1:
        return f"over {format_time(2 ** (bucket - 1) * US)}"
    return f"up to {format_time(2**bucket * US)}"


def _latencies(subject: Subject) -> Iterator[Element]:
    jobs = subject.ending.jobs if subject.ending else []
    rows = []
    for job in jobs:
        if job.steps_us:
            name = f"steps of {job.name}" if len(jobs) > 1 else "steps"
            if job.computing_is_free:
                name = f"communication alone, in the {name} (computing is free)"
            rows.append(_row_from_times(name, [step * US for step in job.steps_us]))
    times: dict[str, list[float]] = {}
    for span in itertools.chain(*subject.spans.values()):
        of_its_kind = times.setdefault(span.name, [])
        if span.end is not None:
            of_its_kind.append(span.end - span.start)
    # A rank keeps the times of only its first calls. Where there were more, the histograms have them all.
    histograms = {
        name: buckets
        for name, buckets in _histograms(subject).items()
        if buckets.total() > len(times.get(name, []))
    }
    rows += [_row_from_times(name, each) for name, each in times.items() if each and name not in histograms]
    rows += [_row_from_histogram(name, buckets) for name, buckets in histograms.items()]
    if rows:
        yield table(["", "count", "p50", "p95", "p99", "slowest"], rows)
    else:
        yield tag("p", "No step or call ended.")
    if histograms:
        yield note("Only each rank's first calls are drawn. All are counted, in buckets that double.")


def _histograms(subject: Subject) -> dict[str, Counter[int]]:
    """By collective, how many calls of all ranks fell in each bucket of latency."""
    histograms: dict[str, Counter[int]] = defaultdict(Counter)
    for life in subject.observation.lives:
        if life.reading.rank:
            for name, latencies in life.reading.rank.latencies.items():
                histograms[name].update(dict(enumerate(latencies.buckets)))
    return histograms


def _links(subject: Subject) -> Iterator[Element]:
    view = subject.view

    def trouble(channel: int) -> tuple[float, ...]:
        port = view.ports[channel]
        harm = port.lost + port.giants + port.damaged + port.dropped + port.trimmed
        return view.far_port(channel).outages, harm, subject.load(channel), port.peak_queue

    rows = []
    for channel in sorted(range(len(view.ports)), key=trouble, reverse=True)[:_MOST_LINKS]:
        port = view.ports[channel]
        counts = (
            port.lost + port.giants + port.damaged,
            port.dropped + port.trimmed,
            port.pauses_sent,
            view.far_port(channel).outages,
        )
        figures = f"{subject.load(channel):.0%}", format_size(port.sent_bytes), format_size(port.peak_queue)
        rows.append([view.direction(channel), *figures, *(f"{each:,}" for each in counts)])
    headings = [
        "",
        "load",
        "sent",
        "peak queue",
        "lost or damaged",
        "dropped or trimmed",
        "pauses",
        "outages",
    ]
    without_frames = ("", "load", "sent", "outages")
    kept = [subject.has_frames or heading in without_frames for heading in headings]
    yield table(list(itertools.compress(headings, kept)), (itertools.compress(row, kept) for row in rows))
    yield note(f"{len(rows)} of {len(view.ports):,} directions: the most troubled, and then the busiest.")


def _host_links(subject: Subject) -> Iterator[Element]:
    """Folders of version 0.1.0 have no readings of these."""
    readings = [each for each in readings_in(subject.view) if each.sent_bytes or each.stalls]
    if not readings:
        return
    readings.sort(key=lambda each: (each.stalled_time, each.busy_time), reverse=True)
    rows = [
        [
            each.direction,
            f"{min(1, each.busy_time / max(1, subject.observation.time)):.0%}",
            format_size(each.sent_bytes),
            format_rate(each.least_rate or each.rate),
            f"{each.stalls:,}",
        ]
        for each in readings[:_MOST_LINKS]
    ]
    yield table(["host link", "busy", "sent", "lowest rate", "stalls"], rows)
    yield note(
        f"{len(rows)} of {len(readings):,} directions in use: the longest stalled, and then the busiest."
    )


def _events(subject: Subject) -> Element | None:
    news = [(each.time, each.event, each.what) for each in subject.observation.news]
    events = sorted(subject.faults + news, key=lambda each: each[0])
    if not events:
        return None
    rows = ([format_time(time), event, what] for time, event, what in events[:_MOST_EVENTS])
    more = None
    if len(events) > _MOST_EVENTS:
        more = note(f"And {len(events) - _MOST_EVENTS:,} more; the trace has them all.")
    return section("Faults and the manager's news", table(["time", "event", "what"], rows), more)
