"""Moves flows on in time. Their rates hold until a flow starts or ends, or the fabric changes.

Solving again at every end would cost a solution for each of a million flows. So once a flow has ended, the
rates stay for a small part of that flow's age, the *grain*, and all that end meanwhile are taken out
together. Each still ends at its own time. What is lost is the use of the room that they leave, for that
while. The flows of a large set are likewise let in a little late, and dated back to their starts.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fabriclab.core.units import NEVER
from fabriclab.flow.connections import NO_CONNECTION
from fabriclab.flow.fair_share import fair_rates
from fabriclab.flow.network import FlowNetwork
from fabriclab.flow.router import Router
from fabriclab.flow.segments import Crossings, Segments
from fabriclab.flow.transfers import Transfer, grain_for
from fabriclab.model.channels import reverse_of
from fabriclab.numerics.dtypes import Array


class _Pace(NamedTuple):
    """The moving flows of one transfer, under the latest solution."""

    # By queue pair and flow, and then their sums by flow.
    parts: Array
    rates: Array
    # Since when each has moved at its rate, and when it ends if that holds.
    since: Array
    ends: Array


class Fluid:
    def __init__(self, network: FlowNetwork, routed_as: Fluid | None = None) -> None:
        """It shares the paths that `routed_as` has worked out on this network, and its connections."""
        self.network = network
        if routed_as:
            self.segments: Segments = routed_as.segments
            self.router: Router = routed_as.router
        else:
            self.segments = Segments(len(network.capacities), network.unlimited_channel)
            self.router = Router(network, self.segments)
        self.now = 0
        # By channel, the payload that it has carried.
        self.carried = np.zeros(len(network.capacities))
        self.solutions = 0
        # The connections that have complained of silence, until the managers are told.
        self.complaints: list[Array] = []
        # In the order of their starts, each with the state of the fabric on which it was routed.
        self.transfers: dict[Transfer, int] = {}
        # Those that had a silent connection when they were routed, though it may not have started yet.
        self._with_silent: set[Transfer] = set()
        # The flows that have just left silent paths, and for how long their other paths have carried on.
        self._head_starts: dict[Transfer, tuple[Array, Array]] = {}
        self._state = network.state
        self._is_solved = True
        # The rest are of the latest solution.
        self._crossings: Crossings | None = None
        self._paces: dict[Transfer, _Pace] = {}
        self._next_end = math.inf

    def add(self, transfer: Transfer) -> None:
        self.settle_accounts()
        self.transfers[transfer] = -1

    def remove(self, transfer: Transfer) -> None:
        if transfer in self.transfers:
            self.settle_accounts()
            self._drop(transfer)

    def _drop(self, transfer: Transfer) -> None:
        self.transfers.pop(transfer, None)
        self._with_silent.discard(transfer)
        self._head_starts.pop(transfer, None)

    @property
    def next_change(self) -> int:
        """When it must next be advanced. Asking settles the rates, so ask once all that is due is done."""
        if self._state != self.network.state:
            self.settle_accounts()
        if not self._is_solved:
            self._solve()
        due = min([self._next_end, *(each.silences.next_due for each in self._with_silent)])
        return NEVER if due >= NEVER else max(self.now, math.ceil(due))

    def advance(self, now: int) -> None:
        """`now` must not be past `next_change`."""
        self.now = now
        if now >= self._next_end:
            self.settle_accounts()
        if self._with_silent:
            for transfer in [each for each in self.transfers if each.silences.next_due <= now]:
                self._probe(transfer)

    def carried_by(self, time: int) -> Array:
        """What `carried` comes to at that time, under the present rates. Asking changes nothing."""
        carried = self.carried.copy()
        self._add_loads(carried, [_moved(each, pace, time) for each, pace in self._paces.items()])
        return carried

    def add_flow_time(self, by_channel: Array, duration: int) -> None:
        """Adds that time to each channel for every flow on it in the latest solution, by the flow's share."""
        if self._crossings and self._paces:
            by_channel[self._crossings.channels] += duration * self._crossings.loads(None)

    def channels_in_use(self) -> list[int]:
        """Those that a flow crosses in the latest solution."""
        if not (self._crossings and self._paces):
            return []
        channels: list[int] = self._crossings.channels[self._crossings.loads(None) > 0].tolist()
        return channels

    def left_at(self, transfer: Transfer, time: int) -> Array:
        """Likewise, what each flow of a transfer has left."""
        left = transfer.left.copy()
        if pace := self._paces.get(transfer):
            left[transfer.moving] -= _moved(transfer, pace, time)
        return left

    def settle_accounts(self) -> None:
        """Moves all flows on from the latest solution to now, which leaves the rates to be solved again."""
        paces = self._paces
        moved = [_moved(transfer, pace, self.now) for transfer, pace in paces.items()]
        self._add_loads(self.carried, moved)
        self._paces = {}
        self._is_solved = False
        self._next_end = math.inf
        for (transfer, pace), amounts in zip(paces.items(), moved, strict=True):
            moving = transfer.moving
            has_ended = pace.ends <= self.now
            transfer.left[moving] -= amounts
            transfer.ends[moving[has_ended]] = pace.ends[has_ended]
            transfer.moving = moving[~has_ended]
            transfer.fresh = 0
            if not len(transfer.moving) and transfer.next_admission == math.inf:
                self._drop(transfer)
                transfer.on_end()

    def _add_loads(self, carried: Array, moved: list[Array]) -> None:
        if not (self._crossings and moved):
            return
        by_row = []
        for pace, amounts in zip(self._paces.values(), moved, strict=True):
            if len(pace.parts) == 1:
                by_row.append(amounts)
            else:
                durations = np.divide(amounts, pace.rates, out=np.zeros(len(amounts)), where=pace.rates > 0)
                by_row.append((pace.parts * durations).ravel())
        carried[self._crossings.channels] += self._crossings.loads(np.concatenate(by_row))

    # Solving.

    def _solve(self) -> None:
        self._state = self.network.state
        self._is_solved = True
        self._next_end = math.inf
        for transfer in self.transfers:
            self._prepare(transfer)
            self._next_end = min(self._next_end, transfer.next_admission)
        active = [transfer for transfer in self.transfers if len(transfer.moving)]
        if not active:
            return
        self.solutions += 1
        demands = [transfer.demand(self.segments) for transfer in active]
        crossings = self.segments.crossings(self.segments.stacked([each.rows for each in demands]))
        capacities = self.network.capacities[crossings.channels]
        limits = np.concatenate([each.limits for each in demands])
        classes = np.concatenate([each.classes for each in demands])
        rates = fair_rates(crossings, capacities, limits, classes, self.network.fabric.classes)
        rates = self._less_acknowledgements(crossings, capacities, rates)
        self._crossings = crossings
        grain = grain_for(sum(len(transfer.starts) for transfer in active))
        first = 0
        for transfer, demand in zip(active, demands, strict=True):
            own = slice(first, first + len(demand.limits))
            first = own.stop
            pace = self._pace(transfer, rates[own])
            self._paces[transfer] = pace
            self._next_end = min(self._next_end, _next_end(transfer, pace, grain))
            transfer.is_starved = not pace.rates.any() and _could_move(crossings, capacities, limits, own)

    def _prepare(self, transfer: Transfer) -> None:
        """Routes it if the fabric has changed, and lets in the flows whose time has come."""
        is_review_due = transfer.left_at_review > 0 and transfer.left[0] <= transfer.left_at_review
        if self.transfers[transfer] != self._state or is_review_due:
            self.transfers[transfer] = self._state
            transfer.take_routes(transfer.route(self.router), self.segments, self.network)
            if np.any(transfer.routed.silent != NO_CONNECTION):
                self._with_silent.add(transfer)
        transfer.admit(self.now)
        transfer.is_starved = False
        if transfer in self._with_silent:
            transfer.silences.review(transfer.routed, transfer.progress(self.now), self.now, self.router)

    def _pace(self, transfer: Transfer, solved: Array) -> _Pace:
        moving = transfer.moving
        parts = solved.reshape(-1, len(moving))
        rates = parts[0] if len(parts) == 1 else parts.sum(axis=0)
        since = np.full(len(moving), float(self.now))
        if transfer.fresh:
            since[-transfer.fresh :] = transfer.starts[moving[-transfer.fresh :]]
        durations = np.divide(transfer.left[moving], rates, out=np.full(len(moving), np.inf), where=rates > 0)
        if transfer.left_at_review > 0 and rates[0] > 0:
            # A stream that is dated back must not get past the start of a flow whose path is silent.
            since = np.maximum(since, self.now - durations + transfer.left_at_review / rates)
        if transfer not in self._head_starts:
            return _Pace(parts, rates, since=since, ends=since + durations)
        # The lost frames filled the window, so no more than that got through, and they are still to be sent.
        flows, lengths = self._head_starts.pop(transfer)
        by_flow = np.zeros(len(transfer.left))
        by_flow[flows] = lengths
        windows = np.divide(
            transfer.routed.windows[moving], rates, out=np.zeros(len(moving)), where=rates > 0
        )
        since -= np.minimum.reduce([by_flow[moving], windows, durations])
        return _Pace(parts, rates, since=since, ends=since + durations)

    def _less_acknowledgements(self, crossings: Crossings, capacities: Array, rates: Array) -> Array:
        """They go ahead of data, so they do not share a channel fairly, but take their part of it first."""
        channels = crossings.channels
        loads = crossings.loads(rates)
        reversed_channels = reverse_of(channels)
        places = np.minimum(channels.searchsorted(reversed_channels), len(channels) - 1)
        loads_back = np.where(channels[places] == reversed_channels, loads[places], 0)
        wanted = loads + loads_back * self.network.ack_shares[channels]
        is_overfull = (wanted > capacities) & (loads > 0)
        if not is_overfull.any():
            return rates
        factors = np.divide(capacities, wanted, out=np.ones(len(loads)), where=is_overfull)
        slowed: Array = rates * crossings.least_on_path(factors)
        return slowed

    # Silent flows.

    def _probe(self, transfer: Transfer) -> None:
        silences = transfer.silences
        answered, durations = silences.take_answered(self.now)
        if len(answered):
            self.settle_accounts()
            routed = transfer.routed.patched(answered, transfer.route(self.router, answered), self.segments)
            transfer.take_routes(routed, self.segments, self.network)
            if not transfer.silences.waits_for_each_frame:
                self._head_starts[transfer] = (answered, durations)
        if silences.next_due <= self.now:
            route = partial(transfer.route, self.router)
            self.complaints.append(silences.time_out(self.now, self.router.connections, route))


def _moved(transfer: Transfer, pace: _Pace, time: int) -> Array:
    left = transfer.left[transfer.moving]
    return np.where(pace.ends <= time, left, np.minimum(left, pace.rates * np.maximum(0, time - pace.since)))


def _next_end(transfer: Transfer, pace: _Pace, grain: float) -> float:
    """When its first flow will have ended, and a little later unless that would be after its last.

    A stream's review comes before that.
    """
    if transfer.left_at_review > 0 and pace.rates[0] > 0:
        return float(pace.ends[0] - transfer.left_at_review / pace.rates[0]) + 1
    first = int(pace.ends.argmin())
    age = pace.ends[first] - transfer.starts[transfer.moving[first]]
    return float(min(pace.ends[first] + grain * age, pace.ends.max()))


def _could_move(crossings: Crossings, capacities: Array, limits: Array, own: slice) -> bool:
    """Whether any of these flows would have a rate if there were no others."""
    return bool(np.any((limits[own] > 0) & (crossings.least_on_path(capacities, crossings.rows[own]) > 0)))
