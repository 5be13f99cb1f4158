"""One line of progress on a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from fabriclab.core.units import format_time
from fabriclab.core.wording import count
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.base import SteppedProgram
from fabriclab.orchestrator.run.progress import Observer, Progress, describe_time_left

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN = 0.2
# Measured on hpn-pod at fidelity flow, where planning and routing are most of a run.
_CPU_SECONDS_TO_SET_UP_A_RANK = 0.001
_ERASE = "\r\x1b[K"


def show_progress(text: str) -> None:
    """The cursor goes back to the start, so whatever is printed next overwrites the line."""
    if sys.stderr.isatty():
        sys.stderr.write(f"{_ERASE}{text}\r")
        sys.stderr.flush()


class _Line:
    def __init__(self, job_set: JobSet) -> None:
        self._ranks = job_set.ranks
        program = job_set.lone_program
        self._of_all = f" of {program.iters}" if isinstance(program, SteppedProgram) and program.iters else ""
        self._has_frames = job_set.fidelity.has_frames
        self._started = time.monotonic()
        self._cpu_at_start = time.process_time()
        self._next_update = self._started + _QUIET_SECONDS
        # The latest virtual time and progress. None until the run's first round has ended.
        self._latest: tuple[int, Progress] | None = None
        # The pace is measured from here, so that setting up does not count in it.
        self._first_wall = self._started
        self._first_share = 0.0
        self.is_shown = False

    def observe(self, now: int, progress: Progress) -> None:
        wall = time.monotonic()
        # A drill's second run starts again from nothing.
        if self._latest is None or progress.share < self._latest[1].share:
            self._first_wall = wall
            self._first_share = progress.share
        self._latest = (now, progress)
        if wall >= self._next_update:
            self._next_update = wall + _SECONDS_BETWEEN
            self.show()

    def show(self) -> None:
        wall = time.monotonic()
        elapsed = f"{wall - self._started:.0f} s wall"
        self.is_shown = True
        if self._latest is None:
            show_progress(f"setting up {count(self._ranks, 'rank')}: {elapsed}{self._left_of_set_up(wall)}")
            return
        now, (steps, share) = self._latest
        done = f", {steps // self._ranks}{self._of_all} steps done" if steps or self._of_all else ""
        left = describe_time_left(share, wall - self._first_wall, self._first_share)
        show_progress(f"running: {format_time(now)} virtual{done}, {elapsed}{left}")

    def _left_of_set_up(self, wall: float) -> str:
        """Nothing moves yet, so this goes by the usual cost. It is empty once that has proved too low."""
        share = (time.process_time() - self._cpu_at_start) / (self._ranks * _CPU_SECONDS_TO_SET_UP_A_RANK)
        return "" if self._has_frames or share >= 1 else describe_time_left(share, wall - self._started)


@contextlib.contextmanager
def progress_line(job_set: JobSet) -> Iterator[Observer]:
    """Of one run, once it has lasted a second."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    line = _Line(job_set)
    finished = threading.Event()

    def keep_it_moving() -> None:
        """Planning a large fabric, or routing its flows, takes many seconds in which no round ends."""
        with contextlib.suppress(OSError):
            while not finished.wait(_QUIET_SECONDS):
                line.show()

    # A user's code may be printing, or stand in a debugger, whenever no round ends.
    ticker = None if job_set.runs_user_code else threading.Thread(target=keep_it_moving, daemon=True)
    if ticker:
        ticker.start()
    try:
        yield line.observe
    finally:
        finished.set()
        if ticker:
            ticker.join()
        if line.is_shown:
            sys.stderr.write(_ERASE)
            sys.stderr.flush()
