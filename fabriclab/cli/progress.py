"""One line of progress on a terminal, once a run has lasted a second."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from fabriclab.core.units import format_time
from fabriclab.nodes.jobs.spec import CollectiveProgram, Job
from fabriclab.orchestrator.run.launch import Observer

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN = 0.2
_ERASE = "\r\x1b[K"


@contextlib.contextmanager
def progress_line(job: Job) -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    started = time.monotonic()
    next_update = started + _QUIET_SECONDS
    total = (
        f" of {job.program.iters}" if isinstance(job.program, CollectiveProgram) and job.program.iters else ""
    )

    def observe(now: int, steps: int) -> None:
        nonlocal next_update
        if (wall := time.monotonic()) >= next_update:
            next_update = wall + _SECONDS_BETWEEN
            done = f", {steps // job.ranks}{total} steps done" if steps or total else ""
            # The cursor goes back to the start, so what a program prints overwrites the line.
            sys.stderr.write(
                f"{_ERASE}running: {format_time(now)} virtual{done}, {wall - started:.0f} s wall\r"
            )
            sys.stderr.flush()

    try:
        yield observe
    finally:
        if next_update > started + _QUIET_SECONDS:
            sys.stderr.write(_ERASE)
            sys.stderr.flush()
