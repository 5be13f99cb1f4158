"""The sets in which flows are started.

Those of a `Messages` each go at their own rate. Those of a `Stream` move in step, as the hops of a ring or a
pipeline do in steady state, and so are one flow to the solver however many there are and however many rounds
they make.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from fabriclab.flow.connections import NO_CONNECTION
from fabriclab.flow.fair_share import fill
from fabriclab.flow.network import FlowNetwork
from fabriclab.flow.router import Routed, Router
from fabriclab.flow.segments import Segments
from fabriclab.flow.silences import Progress, Silences
from fabriclab.model.host_bursts import BURST_BYTES
from fabriclab.numerics.dtypes import Array

# A large set has its rates solved again less promptly, by up to this part of a flow's time. See `fluid`.
_LEAST_GRAIN = 0.002
_MOST_GRAIN = 0.05
_FLOWS_AT_MOST_GRAIN = 50_000


def grain_for(flows: int) -> float:
    return _LEAST_GRAIN + (_MOST_GRAIN - _LEAST_GRAIN) * min(1, flows / _FLOWS_AT_MOST_GRAIN)


class Demand(NamedTuple):
    """What the solver takes of moving flows. With several queue pairs, it has them once for each."""

    rows: Array
    limits: Array
    classes: Array


class Transfer:
    """What `Messages` and `Stream` share. The arrays of `_begin` are by what moves at one rate."""

    routed: Routed
    # Called once the last byte has left.
    on_end: Callable[[], None]

    def __init__(self, senders: Array, receivers: Array, sizes: Array, barred: Collection[int]) -> None:
        self.senders = senders
        self.receivers = receivers
        self.sizes = sizes
        self.barred = barred
        # As in `Router.route`.
        self.turns: Array | None = None
        self.silences = Silences()
        # Whether all of its moving flows have a path that works, and get none of it from a higher priority.
        self.is_starved = False
        # If this is above 0, it takes its routes again once no more is left. Only a stream ever has to.
        self.left_at_review = 0.0

    def _begin(self, amounts: Array, starts: Array) -> None:
        self.amounts = amounts
        self.left = amounts.copy()
        self.starts = starts
        self.ends = np.full(len(amounts), np.nan)
        # The flows that are moving, and all in the order of their starts, of which `admitted` have started.
        self.moving = np.empty(0, np.int64)
        self.by_start = np.argsort(starts, kind="stable")
        self.sorted_starts = starts[self.by_start]
        self.admitted = 0
        # In the same order: the time by which the flow and all before it must have been let in.
        self._admissions = self.sorted_starts
        # How many at the end of `moving` have not been moved yet.
        self.fresh = 0

    @property
    def next_admission(self) -> float:
        return float(self._admissions[self.admitted]) if self.admitted < len(self.starts) else math.inf

    def admit(self, now: int) -> None:
        """Lets in the flows whose time has come."""
        started = int(self.sorted_starts.searchsorted(now, side="right"))
        if started > self.admitted:
            self.moving = np.concatenate([self.moving, self.by_start[self.admitted : started]])
            self.fresh += started - self.admitted
            self.admitted = started

    def route(self, router: Router, flows: Array | slice = slice(None)) -> Routed:
        """How these of its messages would be routed now."""
        turns = None if self.turns is None else self.turns[flows]
        return router.route(
            self.senders[flows], self.receivers[flows], self.barred, sizes=self.sizes[flows], turns=turns
        )

    def progress(self, now: int) -> Progress:
        """That of the messages that have started and not ended."""
        raise NotImplementedError

    def take_routes(self, routed: Routed, segments: Segments, network: FlowNetwork) -> None:
        raise NotImplementedError

    def demand(self, segments: Segments) -> Demand:
        raise NotImplementedError


class Messages(Transfer):
    """A start may lie in the past. Such a message is taken to have had its first rate since then."""

    def __init__(
        self,
        senders: Array,
        receivers: Array,
        sizes: Array,
        starts: Array,
        barred: Collection[int] = (),
        *,
        own_queue_pairs: bool = False,
    ) -> None:
        """With `own_queue_pairs` no two share a connection, as the rows of a flow file do not."""
        super().__init__(senders, receivers, sizes, barred)
        self._begin(np.zeros(len(sizes)), starts)
        self._delays: Array | None = None
        if own_queue_pairs:
            self.turns = _turns_of(senders, receivers, self.by_start)

    def take_routes(self, routed: Routed, segments: Segments, network: FlowNetwork) -> None:
        self.routed = routed
        delays = routed.delays(self.sizes)
        if self._delays is None:
            self.amounts = routed.with_headers(self.sizes)
            self.left = self.amounts.copy()
            self._delays = delays
            self._plan_admissions(delays + self.amounts / routed.rates_alone)
        else:
            # A message that has left is not touched by what happens to its path afterwards.
            self._delays = np.where(np.isnan(self.ends), delays, self._delays)
        # By queue pair. A message is dealt out to them in bursts, so a short one does not use them all.
        self._limits = [routed.limits(self.sizes)]
        if routed.queue_pairs:
            used = np.clip(np.ceil(self.sizes / BURST_BYTES), 1, routed.queue_pair_counts)
            self._limits = [
                np.where(place < used, each.limits(self.sizes / used), 0)
                for place, each in enumerate(routed.queue_pairs)
            ]

    def _plan_admissions(self, times_alone: Array) -> None:
        lateness = grain_for(len(self.starts)) - _LEAST_GRAIN
        latest = (self.starts + lateness * times_alone)[self.by_start]
        self._admissions = np.minimum.accumulate(latest[::-1])[::-1]

    def demand(self, segments: Segments) -> Demand:
        moving = self.moving
        limits = [each[moving] for each in self._limits]
        if len(self.silences.flows):
            is_held = np.isin(moving, self.silences.flows)
            limits = [np.where(is_held, 0, each) for each in limits]
        routed = self.routed
        if not routed.queue_pairs:
            return Demand(routed.rows[moving], limits[0], routed.classes[moving])
        rows = segments.stacked([each.rows[moving] for each in routed.queue_pairs])
        return Demand(rows, np.concatenate(limits), np.tile(routed.classes[moving], len(limits)))

    def progress(self, now: int) -> Progress:
        moving = self.moving
        left = self.left[moving]
        sent = self.amounts[moving] - left
        ages = now - self.starts[moving]
        rates = np.divide(sent, ages, out=self.routed.rates_alone[moving], where=(sent > 0) & (ages > 0))
        return Progress(moving, ages=ages, sent=sent, times_left=left / rates)

    @property
    def arrivals(self) -> Array:
        """When each has reached its receiver, or NaN if it has not ended."""
        arrivals: Array = self.ends if self._delays is None else self.ends + self._delays
        return arrivals


def _turns_of(senders: Array, receivers: Array, by_start: Array) -> Array:
    """For each message, how many between the same two ends start before it."""
    order = by_start[np.lexsort((receivers[by_start], senders[by_start]))]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(senders[order]) != 0) | (np.diff(receivers[order]) != 0)
    places = np.arange(len(order))
    turns = np.empty(len(order), np.int64)
    turns[order] = places - np.maximum.accumulate(np.where(is_first, places, 0))
    return turns


class Stream(Transfer):
    """`sizes` are all that each flow sends. `least_time` gives what latency alone makes the whole take."""

    def __init__(
        self,
        senders: Array,
        receivers: Array,
        sizes: Array,
        start: float,
        least_time: Callable[[Routed], float],
        barred: Collection[int] = (),
    ) -> None:
        super().__init__(senders, receivers, sizes, barred)
        self.silences.waits_for_each_frame = True
        self._least_time = least_time
        # For each flow, the shares of the stream's time after which it starts, and has delivered everything.
        self.starts_after = np.zeros(len(sizes))
        self.done_after = np.ones(len(sizes))
        self._largest = max(1.0, float(sizes.max()))
        self._begin(np.array([self._largest]), np.array([start]))

    def take_routes(self, routed: Routed, segments: Segments, network: FlowNetwork) -> None:
        self.routed = routed
        sizes = np.maximum(1, self.sizes)
        # Where NICs have agreed on a smaller MTU than their network's, the same bytes take more headers.
        weights = sizes / self._largest * routed.with_headers(routed.mtus) / routed.mtus
        by_transport = (routed.limits(sizes) / weights).min()
        rows, shares = by_queue_pair(routed, segments, network)
        limit = min(by_transport, self._largest / max(1, self._least_time(routed)))
        loads = (weights * shares).ravel()
        # A silent path does not hold up the others before its flow has started, nor after it has ended.
        is_silent = routed.silent != NO_CONNECTION
        is_needed = np.tile(self._is_open | ~is_silent, len(shares))
        if not is_needed.all():
            rows = rows[is_needed]
            loads = loads[is_needed]
        next_start = self.starts_after[is_silent & ~self._has_started].min(initial=1)
        self.left_at_review = float((1 - next_start) * self._largest)
        self._demand = Demand(
            rows=np.array([[segments.merged(rows, loads)]]),
            limits=np.array([limit]),
            classes=routed.classes.max(keepdims=True),
        )

    def demand(self, segments: Segments) -> Demand:
        return self._demand._replace(limits=np.zeros(1)) if len(self.silences.flows) else self._demand

    @property
    def share_done(self) -> float:
        return float(1 - self.left[0] / self.amounts[0])

    @property
    def _has_started(self) -> Array:
        """To within a byte, so that rounding cannot put a review off."""
        return self.starts_after <= self.share_done + 1 / self._largest

    @property
    def _is_open(self) -> Array:
        is_open: Array = self._has_started & (self.done_after >= self.share_done)
        return is_open

    def progress(self, now: int) -> Progress:
        flows = np.flatnonzero(self._is_open) if len(self.moving) else self.moving
        starts_after = self.starts_after[flows]
        spans = self.done_after[flows] - starts_after
        done = np.maximum(0, self.share_done - starts_after)
        least_time = self._largest / self._demand.limits[0]
        return Progress(
            flows,
            ages=np.where(starts_after > 0, done * least_time, now - self.starts[0]),
            sent=self.sizes[flows] * done / spans,
            times_left=(spans - done) * least_time,
        )


def by_queue_pair(routed: Routed, segments: Segments, network: FlowNetwork) -> tuple[Array, Array]:
    """For flows that move together: the rows of each queue pair in turn, and its share of each flow's bytes.

    One on a crowded path is given less, by the rate that it reaches.
    """
    if not routed.queue_pairs:
        return routed.rows, np.ones((1, len(routed.rows)))
    rows = segments.stacked([each.rows for each in routed.queue_pairs])
    limits = [
        np.where(place < routed.queue_pair_counts, each.rates_alone, 0)
        for place, each in enumerate(routed.queue_pairs)
    ]
    crossings = segments.crossings(rows)
    # Only cables count. A host link is common to all queue pairs, and does not tell their paths apart.
    is_cable = crossings.channels < network.wiring.channels
    spare = np.where(is_cable, network.rates[crossings.channels], np.inf)
    rates = fill(crossings, crossings.rows, spare, np.concatenate(limits)).reshape(len(limits), -1)
    return rows, rates / rates.sum(axis=0)
