"""Replays a collective at `flow` where it would come out as it did before.

A model's layers make the same few calls thousands of times. One is not solved again if it had the fabric to
itself and has so now, the fabric is the same, and no fault comes before it would end. Each rank then takes as
long as it did, counted from when the last of its group starts.

Groups that start far apart meet less on shared links. So a call is solved again if its groups are closer
together than they were.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.numerics.dtypes import Array

# Starts count as equal if they differ by less than this share of the call's time.
_TOLERANCE = 0.02
# Only so many are kept, since each has a figure for every channel.
_MOST_KEPT = 64


class _Known(NamedTuple):
    version: int
    # Between the first and the last group to start.
    spread: float
    # By group and rank: how long it had started before the last of its group, and how long it took after.
    leads: Array
    durations: Array
    # By channel.
    carried: Array


class KnownCalls:
    def __init__(self, traffic: Traffic, undisturbed_until: Callable[[], int]) -> None:
        """`undisturbed_until` gives a time before which no fault or other job can touch this one."""
        self._traffic = traffic
        self._undisturbed_until = undisturbed_until
        self._known: dict[Hashable, _Known] = {}

    async def run(self, key: Hashable, starts: Array, solve: Callable[[], Awaitable[Array]]) -> Array:
        """For a call beside which nothing of its job runs. Starts and ends are by group and rank."""
        traffic = self._traffic
        fluid = traffic.fluid
        version = fluid.network.version
        horizon = self._undisturbed_until()
        group_starts = starts.max(axis=1, keepdims=True)
        spread = float(group_starts.max() - group_starts.min())
        leads = group_starts - starts
        known = self._known.get(key)
        if known and known.version == version and _is_no_closer(known, spread, leads):
            ends: Array = group_starts + known.durations
            if ends.max() < horizon:
                await traffic.until(ends.max())
                fluid.carried += known.carried
                return ends
        carried_before = fluid.carried.copy()
        ends = await solve()
        if fluid.network.version == version and traffic.now < horizon:
            carried = fluid.carried - carried_before
            self._known[key] = _Known(version, spread, leads, ends - group_starts, carried)
            if len(self._known) > _MOST_KEPT:
                del self._known[next(iter(self._known))]
        return ends


def _is_no_closer(known: _Known, spread: float, leads: Array) -> bool:
    """A rank that started early may have got part of the work done, which it would not if it came later."""
    tolerance = _TOLERANCE * known.durations.max()
    return bool(known.spread <= spread + tolerance and (known.leads - leads).max() <= tolerance)
