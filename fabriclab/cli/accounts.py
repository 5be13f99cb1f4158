"""What the fabric cost a PyTorch script, for a person."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from fabriclab.cli.streams import row
from fabriclab.core.errors import name_ranks
from fabriclab.core.units import US, format_size, format_time
from fabriclab.nodes.jobs.spec import ScriptProgram
from fabriclab.orchestrator.run.result import JobRecord

_SHOWN = 16


def account_lines(program: ScriptProgram, job: JobRecord) -> Iterator[str]:
    if shares := job.waiting:
        spread = (
            f"{statistics.median(shares):.0%} of the median step, from {min(shares):.0%} to {max(shares):.0%}"
        )
        yield row(
            "waiting",
            spread + "; computing takes no time without --compute-rate" * (not program.compute_rate),
        )
    cells = [("collective", "group", "calls", "bytes", "time")] + [
        (
            each.collective,
            name_ranks(each.group),
            f"{each.calls:,}",
            format_size(each.bytes),
            format_time(each.time_us * US),
        )
        for each in job.collectives[:_SHOWN]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, line in enumerate(cells if job.collectives else ()):
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>>", widths, strict=True))
        yield row("" if number else "calls", "  ".join(padded))
    if more := job.collectives[_SHOWN:]:
        yield row("", f"{len(more)} more; --json has them all")
