"""Moves flows on in time. Their rates hold until a flow starts or ends, or the fabric changes.

Flows are started in sets. Those of a `Messages` each go at their own rate. Those of a `Stream` move in step,
as the hops of a ring or a pipeline do in steady state, and so are one flow to the solver however many there
are and however many rounds they make.

Solving again at every end would cost a solution for each of a million flows. So once a flow has ended, the
rates stay for a small part of that flow's age, and all that end meanwhile are taken out together. Each still
ends at its own time. What is lost is the use of the room that they leave, for that while.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from fabriclab.core.units import NEVER
from fabriclab.flow.fair_share import fair_rates
from fabriclab.flow.network import FlowNetwork
from fabriclab.flow.router import Routed, Router
from fabriclab.flow.segments import Crossings, Segments
from fabriclab.model.channels import reverse_of
from fabriclab.numerics.dtypes import Array

# That part of a flow's age grows with the number of flows, between these bounds.
_LEAST_GRAIN = 0.002
_MOST_GRAIN = 0.05
_FLOWS_AT_MOST_GRAIN = 200_000


class Transfer:
    """What `Messages` and `Stream` share. The arrays here are by what the solver takes as one flow."""

    rows: Array
    limits: Array
    classes: Array
    routed: Routed
    # Called once the last byte has left.
    on_end: Callable[[], None]

    def __init__(self, senders: Array, receivers: Array, sizes: Array, barred: Collection[int]) -> None:
        self.senders = senders
        self.receivers = receivers
        self.sizes = sizes
        self.barred = barred
        # Since when some of its flows have had no path that works, or have got none of their path.
        self.cut_since: int | None = None
        self.starved_since: int | None = None

    def begin(self, amounts: Array, starts: Array) -> None:
        self.amounts = amounts
        self.left = amounts.copy()
        self.starts = starts
        self.ends = np.full(len(amounts), np.nan)
        # The flows that are moving, and all in the order of their starts, of which `admitted` have started.
        self.moving = np.empty(0, np.int64)
        self.by_start = np.argsort(starts, kind="stable")
        self.sorted_starts = starts[self.by_start]
        self.admitted = 0
        # How many at the end of `moving` have not been moved yet.
        self.fresh = 0

    @property
    def next_start(self) -> float:
        return float(self.sorted_starts[self.admitted]) if self.admitted < len(self.starts) else math.inf

    @property
    def cut_flows(self) -> Array:
        """The indices of the messages that should be moving, and have no path that works."""
        raise NotImplementedError

    def take_routes(self, routed: Routed, segments: Segments) -> None:
        raise NotImplementedError


class Messages(Transfer):
    """A start may lie in the past. Such a message is taken to have had its first rate since then."""

    def __init__(
        self, senders: Array, receivers: Array, sizes: Array, starts: Array, barred: Collection[int] = ()
    ) -> None:
        super().__init__(senders, receivers, sizes, barred)
        self.begin(np.zeros(len(sizes)), starts)
        self._is_routed = False

    def take_routes(self, routed: Routed, segments: Segments) -> None:
        self.routed = routed
        self.rows = routed.rows
        self.limits = routed.window_rates
        self.classes = routed.classes
        if not self._is_routed:
            self._is_routed = True
            self.amounts = routed.with_headers(self.sizes)
            self.left = self.amounts.copy()

    @property
    def cut_flows(self) -> Array:
        cut: Array = self.moving[self.routed.rates_alone[self.moving] == 0]
        return cut

    @property
    def arrivals(self) -> Array:
        """When each has reached its receiver, or NaN if it has not ended."""
        arrivals: Array = self.ends + self.routed.delays(self.sizes)
        return arrivals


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
        self._least_time = least_time
        self._largest = max(1.0, float(sizes.max()))
        self.begin(np.array([self._largest]), np.array([start]))

    def take_routes(self, routed: Routed, segments: Segments) -> None:
        self.routed = routed
        weights = np.maximum(1, self.sizes) / self._largest
        self.rows = np.array([[segments.merged(routed.rows, weights)]])
        self.classes = routed.classes[:1]
        by_latency = 0 if len(self.cut_flows) else self._largest / max(1, self._least_time(routed))
        self.limits = np.array([min(by_latency, (routed.window_rates / weights).min())])

    @property
    def cut_flows(self) -> Array:
        return np.flatnonzero(self.routed.rates_alone == 0)


class Fluid:
    def __init__(self, network: FlowNetwork) -> None:
        self.network = network
        self.segments = Segments(len(network.capacities), network.unlimited_channel)
        self.router = Router(network, self.segments)
        self.now = 0
        # By channel, the payload that it has carried.
        self.carried = np.zeros(len(network.capacities))
        self.solutions = 0
        # In the order of their starts, each with the version of the fabric on which it was routed.
        self.transfers: dict[Transfer, int] = {}
        self._version = network.version
        self._is_solved = True
        # The rest are of the latest solution. The rates are those of the moving flows, transfer by transfer.
        self._crossings: Crossings | None = None
        self._rates: dict[Transfer, Array] = {}
        self._solved_at = 0
        self._next_change = math.inf

    def add(self, transfer: Transfer) -> None:
        self._move()
        self.transfers[transfer] = -1

    def remove(self, transfer: Transfer) -> None:
        if transfer in self.transfers:
            self._move()
            self.transfers.pop(transfer, None)

    @property
    def next_change(self) -> int:
        """When it must next be advanced. Asking settles the rates, so ask once all that is due is done."""
        if self._version != self.network.version:
            self._move()
        if not self._is_solved:
            self._solve()
        return NEVER if self._next_change >= NEVER else max(self.now, math.ceil(self._next_change))

    def advance(self, now: int) -> None:
        """`now` must not be past `next_change`."""
        self.now = now
        if now >= self._next_change:
            self._move()

    def settle_accounts(self) -> None:
        """Brings `carried`, and what each flow has left, up to the present."""
        self._move()

    def _move(self) -> None:
        """Moves all flows on from the latest solution to now, which leaves the rates to be solved again."""
        rates = self._rates
        self._rates = {}
        self._is_solved = False
        self._next_change = math.inf
        moved = [self._move_flows(transfer, each) for transfer, each in rates.items()]
        if self._crossings and moved:
            self.carried[self._crossings.channels] += self._crossings.loads(np.concatenate(moved))
        for transfer in rates:
            if not len(transfer.moving) and transfer.next_start == math.inf:
                del self.transfers[transfer]
                transfer.on_end()

    def _move_flows(self, transfer: Transfer, rates: Array) -> Array:
        moving = transfer.moving
        left = transfer.left[moving]
        since = self._moving_since(transfer)
        ends = self._ends(transfer, rates)
        has_ended = ends <= self.now
        moved: Array = np.where(has_ended, left, np.minimum(left, rates * (self.now - since)))
        transfer.left[moving] = left - moved
        transfer.ends[moving[has_ended]] = ends[has_ended]
        transfer.moving = moving[~has_ended]
        transfer.fresh = 0
        return moved

    def _ends(self, transfer: Transfer, rates: Array) -> Array:
        """When each moving flow ends if these rates hold."""
        left = transfer.left[transfer.moving]
        durations = np.divide(left, rates, out=np.full(len(left), np.inf), where=rates > 0)
        ends: Array = self._moving_since(transfer) + durations
        return ends

    def _moving_since(self, transfer: Transfer) -> Array:
        since = np.full(len(transfer.moving), float(self._solved_at))
        if transfer.fresh:
            since[-transfer.fresh :] = transfer.starts[transfer.moving[-transfer.fresh :]]
        return since

    def _solve(self) -> None:
        self._version = self.network.version
        self._is_solved = True
        self._solved_at = self.now
        self._next_change = math.inf
        for transfer in self.transfers:
            self._prepare(transfer)
            self._next_change = min(self._next_change, transfer.next_start)
        active = [transfer for transfer in self.transfers if len(transfer.moving)]
        if not active:
            return
        self.solutions += 1
        crossings = self.segments.crossings(
            self.segments.stacked([each.rows[each.moving] for each in active])
        )
        capacities = self.network.capacities[crossings.channels]
        limits = np.concatenate([each.limits[each.moving] for each in active])
        classes = np.concatenate([each.classes[each.moving] for each in active])
        rates = fair_rates(crossings, capacities, limits, classes, self.network.fabric.classes)
        rates = self._less_acknowledgements(crossings, capacities, rates)
        self._crossings = crossings
        edges = np.cumsum([len(each.moving) for each in active])[:-1]
        self._rates = dict(zip(active, np.split(rates, edges), strict=True))
        grain = _LEAST_GRAIN + (_MOST_GRAIN - _LEAST_GRAIN) * min(1, len(rates) / _FLOWS_AT_MOST_GRAIN)
        for transfer, own_rates in self._rates.items():
            self._note_stalls(transfer, own_rates)
            self._next_change = min(self._next_change, self._next_end(transfer, own_rates, grain))

    def _prepare(self, transfer: Transfer) -> None:
        """Routes it if the fabric has changed, and lets in the flows whose time has come."""
        if self.transfers[transfer] != self._version:
            self.transfers[transfer] = self._version
            routed = self.router.route(transfer.senders, transfer.receivers, transfer.barred)
            transfer.take_routes(routed, self.segments)
        if transfer.next_start <= self.now:
            started = int(np.searchsorted(transfer.sorted_starts, self.now, side="right"))
            transfer.moving = np.concatenate(
                [transfer.moving, transfer.by_start[transfer.admitted : started]]
            )
            transfer.fresh = started - transfer.admitted
            transfer.admitted = started

    def _less_acknowledgements(self, crossings: Crossings, capacities: Array, rates: Array) -> Array:
        """They go ahead of data, so they do not share a channel fairly, but take their part of it first."""
        channels = crossings.channels
        loads = crossings.loads(rates)
        reverse = np.minimum(np.searchsorted(channels, reverse_of(channels)), len(channels) - 1)  # type: ignore[arg-type]
        is_used_both_ways = channels[reverse] == reverse_of(channels)  # type: ignore[arg-type]
        room = capacities - np.where(is_used_both_ways, loads[reverse], 0) * self.network.ack_shares[channels]
        factors = np.divide(room, loads, out=np.ones(len(loads)), where=(loads > room) & (room > 0))
        slowed: Array = rates * crossings.least_on_path(factors)
        return slowed

    def _note_stalls(self, transfer: Transfer, rates: Array) -> None:
        is_stalled = not rates.all()
        is_cut = is_stalled and len(transfer.cut_flows) > 0
        if not is_cut:
            transfer.cut_since = None
        elif transfer.cut_since is None:
            transfer.cut_since = self.now
        if rates.any() or is_cut:
            transfer.starved_since = None
        elif transfer.starved_since is None:
            transfer.starved_since = self.now

    def _next_end(self, transfer: Transfer, rates: Array, grain: float) -> float:
        """When its first flow will have ended, and a little later unless that would be after its last."""
        ends = self._ends(transfer, rates)
        first = int(ends.argmin())
        age = ends[first] - transfer.starts[transfer.moving[first]]
        return float(min(ends[first] + grain * age, ends.max()))
