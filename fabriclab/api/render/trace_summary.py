"""The lines of a summary that are about a trace."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.api.render.text import row
from fabriclab.core.units import US, format_time
from fabriclab.core.wording import count
from fabriclab.orchestrator.results.result import TraceCallRecord, TraceRecord

_GROUPS_SHOWN = 4
# A rank is worth naming apart if it waits this many times as long as the mean.
_UNEVEN = 1.05


def trace_lines(trace: TraceRecord) -> Iterator[str]:
    yield row("trace", f"{trace.name}, read as {trace.format}, on {count(trace.ranks, 'rank')}")
    for note in trace.notes:
        yield row("", note)
    if trace.warnings:
        yield row("", f"{count(len(trace.warnings), 'warning')} of what was left out or guessed")
    if trace.compute_us is None or trace.exposed_communication_us is None or trace.most_exposed_us is None:
        return
    computing = format_time(trace.compute_us * US)
    exposed = format_time(trace.exposed_communication_us * US)
    bubble = f", {format_time(trace.bubble_us * US)} of bubble" if trace.bubble_us else ""
    times = f"{computing} computing, {exposed} exposed communication{bubble}, on the mean rank"
    if trace.most_exposed_us > _UNEVEN * trace.exposed_communication_us:
        times += f"; up to {format_time(trace.most_exposed_us * US)} exposed on one"
    yield row("a pass", times)
    for number, calls in enumerate(trace.collectives):
        yield row("" if number else "rank 0", _describe_calls(calls, trace.ranks))


def _describe_calls(calls: TraceCallRecord, ranks: int) -> str:
    text = f"{calls.collective}: {count(calls.calls, 'call')}, {count(calls.bytes, 'byte')}"
    if 1 < len(calls.by_group) <= _GROUPS_SHOWN:
        shares = [f"{own['calls']:,} on {name}" for name, own in calls.by_group.items()]
        text += f" ({', '.join(shares)})"
    if (calls.calls * ranks, calls.bytes * ranks) != (calls.calls_of_all_ranks, calls.bytes_of_all_ranks):
        text += f"; all ranks: {count(calls.calls_of_all_ranks, 'call')}, "
        text += count(calls.bytes_of_all_ranks, "byte")
    return text
