"""When a job has recovered from a fault.

The first step that ends after a fault need not have felt it: it may have been almost over, or may not have
used the broken part. So the steps that the fault could have held up are searched for a stall, which is the
time by which a step outlasts a usual one, and the job has recovered once the stalled step has ended.
"""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.core.units import NEVER
from fabriclab.orchestrator.control.timeline import Event, EventKind
from fabriclab.orchestrator.topology.faults.fault import Effect

# The events after which a part that was out of use holds up no new step.
_REMEDIES = (EventKind.OVER, EventKind.REROUTED)
# The events with which a fault strikes, the first time or again.
_STRIKES = (EventKind.FAULT, EventKind.REBOOTING)
# Steps differ by this share of their time with no fault at all.
_JITTER = 0.02


class Pace(NamedTuple):
    """How one job in the foreground got on."""

    # When each step started and ended, in order.
    steps: list[tuple[int, int]]
    end: int
    has_failed: bool


class Firing(NamedTuple):
    time: int
    effect: Effect


class Recovery(NamedTuple):
    fired: int
    # None if the job did not recover.
    ended: int | None


class _Episode(NamedTuple):
    fired: int
    # When the fabric had dealt with the fault. A stall that begins later has another cause.
    settled: int
    # When a lasting slowdown ends. It may slow every step until then, so only the first of those counts.
    slowed_until: int | None


class _Stall(NamedTuple):
    length: int
    # None if the job failed in it.
    end: int | None


def recoveries_from(
    first_firings: Sequence[Firing],
    timeline: Sequence[Event],
    paces: Sequence[Pace],
    step_ends: Sequence[int],
) -> list[Recovery]:
    """One for each fault's first firing, and one for each repeat whose stall those do not cover.

    `step_ends` are those of all the jobs together.
    """
    if not first_firings:
        return []
    history = _History(first_firings, timeline, paces, step_ends)
    recoveries = [Recovery(firing.time, history.recovery(firing).end) for firing in first_firings]
    longest = max((each.ended - each.fired for each in recoveries if each.ended is not None), default=0)
    for time in history.repeats:
        stall = history.recovery(Firing(time, Effect.OUTAGE))
        if stall.end is not None and stall.length > longest:
            recoveries.append(Recovery(time, stall.end))
            longest = stall.end - time
    return recoveries


class _History:
    def __init__(
        self,
        first_firings: Sequence[Firing],
        timeline: Sequence[Event],
        paces: Sequence[Pace],
        step_ends: Sequence[int],
    ) -> None:
        first_times = {firing.time for firing in first_firings}
        self.repeats = sorted({event.time for event in timeline if event.kind in _STRIKES} - first_times)
        self._firings = [*sorted([*first_times, *self.repeats]), NEVER]
        self._events = sorted(timeline)
        self._jobs = [_Steps(pace, first_fault=self._firings[0]) for pace in paces]
        self._step_ends = sorted(step_ends)

    def recovery(self, firing: Firing) -> _Stall:
        """The longest stall of any job, and when every job had got over its own."""
        place = bisect.bisect_right(self._step_ends, firing.time)
        if place == len(self._step_ends):
            return _Stall(0, None)
        episode = self._episode(firing)
        stalls = [_Stall(0, self._step_ends[place])]
        stalls += [stall for job in self._jobs if (stall := job.stall(episode))]
        ends = [stall.end for stall in stalls if stall.end is not None]
        return _Stall(max(stall.length for stall in stalls), max(ends) if len(ends) == len(stalls) else None)

    def _episode(self, firing: Firing) -> _Episode:
        next_firing = self._firings[bisect.bisect_right(self._firings, firing.time)]
        first = bisect.bisect_left(self._events, firing.time, key=lambda event: event.time)
        last = bisect.bisect_left(self._events, next_firing, key=lambda event: event.time)
        reactions = self._events[first:last]
        settled = reactions[-1].time if reactions else firing.time
        is_remedied = any(event.kind in _REMEDIES for event in reactions)
        if is_remedied or firing.effect is Effect.MOMENT:
            return _Episode(firing.time, settled, slowed_until=None)
        if firing.effect is Effect.SLOWDOWN:
            return _Episode(firing.time, settled, slowed_until=next_firing)
        return _Episode(firing.time, settled=next_firing, slowed_until=None)


class _Steps:
    def __init__(self, pace: Pace, first_fault: int) -> None:
        self._has_failed = pace.has_failed
        # What follows the last step counts as one more, since a job can stall or fail there too.
        last_end = pace.steps[-1][1] if pace.steps else 0
        spans = [*pace.steps, (last_end, max(last_end, pace.end))]
        self._starts = [start for start, _ in spans]
        self._ends = [end for _, end in spans]
        self._usual = _usual_length(pace.steps, first_fault)

    def stall(self, episode: _Episode) -> _Stall | None:
        """None if the job was not held up, beyond the step that was under way."""
        fired = episode.fired
        first = bisect.bisect_right(self._ends, fired)
        if first == len(self._ends):
            return None
        steps = range(first, self._last_suspect(first, episode) + 1)
        longest = max(self._delay(step, fired) for step in steps)
        if self._has_failed and steps[-1] == len(self._ends) - 1:
            return _Stall(longest, None)
        # A short delay that fits into the rest of the step under way adds nothing to the recovery.
        is_covered = longest <= min(self._ends[first] - fired, self._usual / 2)
        if is_covered or longest <= _JITTER * self._usual:
            return None
        # Where several steps are about as slow, the job is moving again with the first of them.
        return next(
            _Stall(longest, self._ends[step])
            for step in steps
            if self._delay(step, fired) >= longest / 2 and self._ends[step] - fired >= longest
        )

    def _last_suspect(self, first: int, episode: _Episode) -> int:
        """The last of the steps from `first` on that the fault could have stalled."""
        fired = episode.fired
        last = max(first, bisect.bisect_right(self._starts, episode.settled) - 1)
        first_wholly_after = min(bisect.bisect_left(self._starts, fired), len(self._starts) - 1)
        # With no step from before a slowdown, nothing tells the steps that it has slowed from the others.
        if episode.slowed_until is not None and first > 0:
            for step in range(first_wholly_after, bisect.bisect_left(self._starts, episode.slowed_until)):
                if self._delay(step, fired) > _JITTER * self._usual:
                    return max(last, step)
        has_shown = any(self._delay(step, fired) > self._usual / 2 for step in range(first, last + 1))
        return last if has_shown else max(last, first_wholly_after)

    def _delay(self, step: int, fired: int) -> int:
        """By how much the step outlasts a usual one. Time from before the fault fired does not count."""
        length = self._ends[step] - self._starts[step]
        return min(length - self._usual, self._ends[step] - fired)


def _usual_length(steps: Sequence[tuple[int, int]], first_fault: int) -> int:
    lengths = [end - start for start, end in steps]
    healthy = [end - start for start, end in steps if end <= first_fault]
    if not healthy:
        return min(lengths, default=0)
    # The few steps before an early fault may be slow with setting up, and would then hide a stall.
    return min(statistics.median_high(healthy), statistics.median_low(lengths))
