"""How far a run has got, and how long it may yet take. Neither has any effect on the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fabriclab.nodes.job import JobSet

# With less than this done, the time left would be a wild guess.
_LEAST_SHARE = 0.002


class Progress(NamedTuple):
    # Those that all ranks together have ended.
    steps: int
    # From 0 to 1. It stays 0 where only a user's code knows how much there is to do.
    share: float = 0


# It gets the virtual time and the progress. It may raise to stop the run.
Observer = Callable[[int, Progress], None]


class ProgressGauge:
    """Goes by the steps that have ended, and within a step by the bytes that have reached the xPUs."""

    def __init__(self, job_set: JobSet, time_limit: int | None = None) -> None:
        jobs = [job for job in job_set.jobs if not job.background]
        is_known = not any(job.program.marks_own_steps or job.program.is_endless for job in jobs)
        self._steps = sum(job.ranks * job.program.step_count for job in jobs) if is_known else 0
        self._ranks = job_set.ranks
        self._payload = sum(job.payload_per_step * job.program.step_count for job in jobs)
        self._time_limit = time_limit

    def read(self, now: int, steps: int, payload: int = 0) -> Progress:
        share = now / self._time_limit if self._time_limit else 0
        if self._steps:
            share = max(share, steps / self._steps)
        if self._steps and self._payload:
            # The bytes of a step are only an estimate, so they never count beyond the step that is under way.
            share = max(share, min(payload / self._payload, (steps + self._ranks) / self._steps))
        return Progress(steps, min(1, share))


def describe_time_left(share: float, seconds: float, share_before: float = 0) -> str:
    """The end of a line of progress. In so many `seconds` the work has got from `share_before` to `share`."""
    gained = share - share_before
    if gained < _LEAST_SHARE:
        return ""
    if share >= 1:
        return ", nearly done"
    left = seconds * (1 - share) / gained
    if left >= 2 * 3600:
        words = f"{left / 3600:.0f} h"
    elif left >= 120:
        words = f"{left / 60:.0f} min"
    else:
        words = f"{max(1, left):.0f} s"
    return f", {int(100 * share)}%, about {words} left"
