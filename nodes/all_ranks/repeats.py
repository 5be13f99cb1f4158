"""Replays a job's work where it would come out as it did before, so that steady state costs almost nothing.

That is so if the fabric is the same, nothing else will happen in it meanwhile, and the ranks are as far
apart as they were then.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

import numpy as np

from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.numerics.dtypes import Array

# The ranks are as far apart as before if none differs by more than this share of the work's time.
_TOLERANCE = 0.005
# Only so many of the latest are kept, since each has a figure for every channel.
_OUTCOMES_KEPT = 8


class _Outcome(NamedTuple):
    """Times are counted from the start of the work."""

    key: Hashable
    version: int
    before: Array
    after: Array
    duration: int
    returned: Array | None
    # By channel.
    carried: Array


class Repeats:
    def __init__(
        self, traffic: Traffic, timeline: Timeline, xpus: Array, undisturbed_until: Callable[[], int]
    ) -> None:
        """`undisturbed_until` gives a time before which no fault or other job can touch this one."""
        self._traffic = traffic
        self._timeline = timeline
        self._xpus = xpus
        self._undisturbed_until = undisturbed_until
        self._outcomes: deque[_Outcome] = deque(maxlen=_OUTCOMES_KEPT)

    async def run(self, key: Hashable, work: Callable[[], Awaitable[Array | None]]) -> Array | None:
        """Work with the same key must be the same. It may return times, and ends with its last rank."""
        traffic = self._traffic
        fluid = traffic.fluid
        start = traffic.now
        version = fluid.network.version
        horizon = self._undisturbed_until()
        if horizon <= start:
            return await work()
        before = self._lags()
        for known in self._outcomes:
            is_same = known.key == key and known.version == version and start + known.duration < horizon
            if is_same and np.abs(known.before - before).max() <= _TOLERANCE * known.duration:
                await traffic.until(start + known.duration)
                self._timeline.move_on_to(start + known.after)
                fluid.carried += known.carried
                return None if known.returned is None else start + known.returned
        carried_before = fluid.carried.copy()
        returned = await work()
        if fluid.network.version == version and traffic.now < horizon:
            outcome = _Outcome(
                key=key,
                version=version,
                before=before,
                after=self._timeline.times() - start,
                duration=traffic.now - start,
                returned=None if returned is None else returned - start,
                carried=fluid.carried - carried_before,
            )
            self._outcomes.appendleft(outcome)
        return returned

    def _lags(self) -> Array:
        """The ranks' times, counted from now. What lies before the earliest rank can hold nobody up."""
        earliest = self._timeline.ready[self._xpus].min()
        lags: Array = np.maximum(self._timeline.times()[:, self._xpus], earliest) - self._traffic.now
        return lags
