"""Whether a drill's two runs did the same work, so that their times and results can be compared."""

from __future__ import annotations

import bisect
import itertools
from typing import NamedTuple

from fabriclab.core.units import US
from fabriclab.nodes.job import Job, JobSet
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.results.job_records import steps_of
from fabriclab.orchestrator.run.outcome import Outcome

# After these a program goes on in its own way: it may redo steps, skip some, or share them out anew.
_REGROUPINGS = (EventKind.SHRUNK, EventKind.REPLACED, EventKind.GAVE_UP)


class Unequal(NamedTuple):
    job: str
    with_faults: int
    without_faults: int


def unequal_steps(job_set: JobSet, faulty: Outcome, clean: Outcome, *, may_end_early: bool) -> Unequal | None:
    """The first job whose runs took numbers of steps that no restart explains.

    `may_end_early` allows fewer steps under the faults, as of a program that runs for a fixed time.
    """
    for job, with_faults, without in zip(job_set.jobs, faulty.result.jobs, clean.result.jobs, strict=True):
        if job.background or not (with_faults.ok and without.ok):
            continue
        least, most = _steps_expected(job, faulty)
        taken = len(without.steps_us)
        if taken < least or (most is not None and taken > most and not may_end_early):
            return Unequal(job.name, len(with_faults.steps_us), taken)
    return None


def _steps_expected(job: Job, faulty: Outcome) -> tuple[int, int | None]:
    """The fewest and the most steps that the same work can take without faults."""
    ends = sorted(end for _, end in steps_of([job], faulty.devices))

    def steps_before(*kinds: EventKind) -> list[int]:
        events = (event for event in faulty.result.timeline if event.event in kinds)
        return [bisect.bisect_right(ends, round(event.time_us * US)) for event in events]

    if job.runs_script and steps_before(EventKind.SHRUNK):
        # Fewer ranks may share the same work out over more steps, or leave some of it undone.
        return min(steps_before(EventKind.SHRUNK, EventKind.RESTARTED)), None
    if job.runs_script:
        # An attempt may redo steps of the one before, but none has more to do than the whole job.
        restarts = steps_before(EventKind.RESTARTED)
        attempts = [last - first for first, last in itertools.pairwise([0, *restarts, len(ends)])]
        # A step that a restart interrupted may be in the checkpoint, and yet not have been counted.
        return max(attempts), len(ends) + len(restarts)
    if regroupings := steps_before(*_REGROUPINGS):
        return regroupings[0], None
    return len(ends), len(ends)
