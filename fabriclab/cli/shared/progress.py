"""One line of progress on a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fabriclab.core.units import format_time
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram

if TYPE_CHECKING:
    from fabriclab.orchestrator.run.launch import Observer

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN = 0.2
_ERASE = "\r\x1b[K"


def show_progress(text: str) -> None:
    """The cursor goes back to the start, so whatever is printed next overwrites the line."""
    if sys.stderr.isatty():
        sys.stderr.write(f"{_ERASE}{text}\r")
        sys.stderr.flush()


@contextlib.contextmanager
def progress_line(job_set: JobSet) -> Iterator[Observer]:
    """Of one run, once it has lasted a second."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    started = time.monotonic()
    next_update = started + _QUIET_SECONDS
    program = job_set.lone_program
    total = f" of {program.iters}" if isinstance(program, CollectiveProgram) and program.iters else ""

    def observe(now: int, steps: int) -> None:
        nonlocal next_update
        if (wall := time.monotonic()) >= next_update:
            next_update = wall + _SECONDS_BETWEEN
            done = f", {steps // job_set.ranks}{total} steps done" if steps or total else ""
            show_progress(f"running: {format_time(now)} virtual{done}, {wall - started:.0f} s wall")

    try:
        yield observe
    finally:
        if next_update > started + _QUIET_SECONDS:
            sys.stderr.write(_ERASE)
            sys.stderr.flush()
