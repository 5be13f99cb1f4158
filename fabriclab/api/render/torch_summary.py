"""What the fabric cost a PyTorch script, for a person."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from fabriclab.api.render.table import Column, table
from fabriclab.api.render.text import row
from fabriclab.core.errors import name_ranks
from fabriclab.core.units import US, format_size, format_time
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.results.result import JobRecord

_SHOWN = 16


def account_lines(program: ScriptProgram, job: JobRecord) -> Iterator[str]:
    if (shares := job.waiting) and not program.has_free_computing:
        spread = (
            f"{statistics.median(shares):.0%} of the median step, from {min(shares):.0%} to {max(shares):.0%}"
        )
        yield row("waiting", spread)
    if program.compute_rate:
        yield row("computing", f"charged at {program.compute_rate / 10**12:,.6g} TFLOPS")
    calls = job.collectives[:_SHOWN]
    labels = [
        Column(["collective", *(each.collective for each in calls)], is_text=True),
        Column(["group", *(name_ranks(each.group) for each in calls)], is_text=True),
    ]
    figures = [
        Column(["calls", *(f"{each.calls:,}" for each in calls)]),
        Column(["bytes", *(format_size(each.bytes) for each in calls)]),
        Column(["time", *(format_time(each.time_us * US) for each in calls)]),
    ]
    for number, line in enumerate(table(labels, figures) if calls else ()):
        yield row("" if number else "calls", line)
    if more := job.collectives[_SHOWN:]:
        yield row("", f"{len(more)} more; --json has them all")
