"""Runs a series of exchanges, in which each rank goes on to the next as soon as its own messages have come.

A rank that is ahead then shares its cables with messages of earlier exchanges, and slows them down. To start
every message at its own time would take a solution of the rates for each. So messages are started in batches:
whenever none is left in flight, and otherwise only at a few ticks in the course of the series. Each is dated
back to its own time, and is credited with what it would have sent since. Where all ranks keep in step, an
exchange is one batch.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.nodes.all_ranks.timeline import Timeline
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, joined
from fabriclab.nodes.hostlink import SHORT_BYTES
from fabriclab.numerics.dtypes import Array

# About how many ticks a series has.
_TICKS = 32


class _Progress:
    """How far one exchange has got. A time that is not known yet is infinite."""

    def __init__(self, phase: Exchange, timeline: Timeline) -> None:
        flows = phase.flows
        xpus = len(timeline.ready)
        self.phase = phase
        # These three are by flow.
        self.step_costs = timeline.step_costs_of(phase)
        self.starts = np.full(len(flows.sizes), np.inf)
        self.is_unsent = np.ones(len(flows.sizes), bool)
        # By xPU: how many messages and acknowledgements it still waits for, and when the latest came.
        self.missing = np.bincount(flows.receivers, minlength=xpus)
        if phase.is_awaited:
            self.missing += np.bincount(flows.senders, minlength=xpus)
        self._latest = np.zeros(xpus)

    def enter(self, entered: Array) -> Array:
        """Takes when each xPU gets to this exchange, and gives when it gets past it."""
        self.starts = entered[self.phase.flows.senders] + self.step_costs
        return np.where(self.missing > 0, np.inf, np.maximum(entered, self._latest))

    def hear(self, xpus: Array, times: Array) -> None:
        self.missing -= np.bincount(xpus, minlength=len(self.missing))
        np.maximum.at(self._latest, xpus, times)


class _Batch:
    """Messages that were started together."""

    def __init__(self, parts: list[tuple[_Progress, Array]], traffic: Traffic, timeline: Timeline) -> None:
        """Each part has an exchange, and the numbers of some of its flows."""
        self._timeline = timeline
        self._exchanges = [exchange for exchange, _ in parts]
        self._part_of = np.repeat(np.arange(len(parts)), [len(numbers) for _, numbers in parts])
        self._flows = joined(exchange.phase.flows.subset(numbers) for exchange, numbers in parts)
        prepared = np.concatenate([exchange.starts[numbers] for exchange, numbers in parts])
        starts = np.maximum(prepared, timeline.nics_free(self._flows))
        self._handed_over = starts + timeline.waits_at_host_link(self._flows)
        self._is_open = np.ones(len(starts), bool)
        self._messages = traffic.messages(self._flows, starts)
        self.task = asyncio.ensure_future(traffic.run(self._messages))

    @property
    def open_pairs(self) -> Array:
        return _pairs_of(self._flows.subset(self._is_open))

    def deliver(self) -> None:
        """Tells the exchanges of the messages that have ended since it last did."""
        messages = self._messages
        has_ended = self._is_open & ~np.isnan(messages.ends)
        if not has_ended.any():
            return
        self._is_open &= ~has_ended
        self._timeline.occupy_nics(self._flows.subset(has_ended), messages.ends[has_ended])
        flows = self._flows
        routed = messages.routed
        # A message that had a cable to itself was still late by its wait at the host link.
        least_ends = self._handed_over + flows.totals / routed.rates_alone
        arrivals = messages.arrivals + np.maximum(0, least_ends - messages.ends)
        for part, exchange in enumerate(self._exchanges):
            own = has_ended & (self._part_of == part)
            exchange.hear(flows.receivers[own], arrivals[own])
            if exchange.phase.is_awaited:
                acknowledged = self._timeline.acknowledged(flows, arrivals, routed.latencies)
                exchange.hear(flows.senders[own], acknowledged[own])


class Exchanges:
    def __init__(self, phases: Sequence[Exchange], traffic: Traffic, timeline: Timeline) -> None:
        self._traffic = traffic
        self._timeline = timeline
        # The exchanges that no rank has got to, and those before them that are not over.
        self._later = deque(phases)
        self._open: deque[_Progress] = deque()
        self._batches: list[_Batch] = []
        self._takes_part = np.zeros(len(timeline.ready), bool)
        for phase in phases:
            self._takes_part[phase.flows.senders] = True
            self._takes_part[phase.flows.receivers] = True
        self._least_tick = _rough_time(phases, traffic) / _TICKS
        self._started_at = traffic.now

    async def run(self) -> None:
        """Returns once the last byte has left."""
        try:
            while self._advance():
                has_started_any = await self._start_what_is_due()
                # Messages that are dated back may be over already, and their receivers further on by now.
                await self._wait_for_batches(1 if has_started_any else self._tick)
        finally:
            for batch in self._batches:
                batch.task.cancel()

    @property
    def _tick(self) -> float:
        """It grows with the time taken, so that a long stall costs few of them."""
        return max(self._least_tick, (self._traffic.now - self._started_at) / _TICKS)

    def _advance(self) -> bool:
        """Moves the ranks on by the messages that have come. False once all are past the last exchange."""
        for batch in self._batches:
            batch.deliver()
        self._batches = [batch for batch in self._batches if not batch.task.done()]
        ready = self._timeline.ready
        while self._open and not self._open[0].missing.any():
            ready[:] = self._open.popleft().enter(ready)
        entered = ready
        for exchange in self._open:
            entered = exchange.enter(entered)
        while self._later and np.isfinite(entered[self._takes_part]).any():
            self._open.append(_Progress(self._later.popleft(), self._timeline))
            entered = self._open[-1].enter(entered)
        return bool(self._open or self._batches)

    async def _start_what_is_due(self) -> bool:
        traffic = self._traffic
        if not self._batches:
            known = np.concatenate([exchange.starts[exchange.is_unsent] for exchange in self._open])
            known = known[np.isfinite(known)]
            await traffic.until(known[known <= known.min() + self._tick].max())
        busy_pairs = np.concatenate([np.empty(0, int), *(batch.open_pairs for batch in self._batches)])
        parts = []
        for exchange in self._open:
            due = np.flatnonzero(exchange.is_unsent & (exchange.starts <= traffic.now))
            if len(due) and self._batches:
                # The messages to one peer keep their order.
                due = due[~np.isin(_pairs_of(exchange.phase.flows.subset(due)), busy_pairs)]
            if len(due):
                exchange.is_unsent[due] = False
                parts.append((exchange, due))
        if parts:
            self._batches.append(_Batch(parts, traffic, self._timeline))
        return bool(parts)

    async def _wait_for_batches(self, patience: float) -> None:
        has_more = bool(self._later) or any(exchange.is_unsent.any() for exchange in self._open)
        timeout = patience / SECOND if has_more and math.isfinite(self._tick) else None
        ended, _ = await asyncio.wait([batch.task for batch in self._batches], timeout=timeout)
        for task in ended:
            task.result()


def _pairs_of(flows: Flows) -> Array:
    """A number for each flow, which it shares with those that have the same sender and receiver."""
    pairs: Array = (flows.senders.astype(np.int64) << 32) + flows.receivers
    return pairs


def _rough_time(phases: Sequence[Exchange], traffic: Traffic) -> float:
    """As if all went at the pace of the first. It is infinite if no message could slow another."""
    if all(phase.flows.sizes.max() <= SHORT_BYTES for phase in phases):
        return math.inf
    first = phases[0].flows
    routed = traffic.route(first.senders, first.receivers)
    most_bytes = sum(np.bincount(phase.flows.senders, phase.flows.totals).max() for phase in phases)
    slowest = routed.rates_alone.min()
    return float(max(1, len(phases) * routed.latencies.max() + most_bytes / slowest))
