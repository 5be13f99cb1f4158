"""The flows that get no answer from their peers, and what their connections do about that.

Such a flow stands still. Its connection times out, backs off and probes, as in `transport.recovery`, and at
each timeout it may leave its path, as in `transport.paths`. The flow goes on an RTT after a probe has found a
path that works. So a repair, or the manager's new routes, help it only at its next probe.

A loss is found sooner if later frames get through, by another path or after a brief outage. That takes a
message which goes on for longer than the reordering allowance. The loss of its tail waits for the timeout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fabriclab.flow.connections import NO_CONNECTION, Connections
from fabriclab.flow.router import Routed, Router
from fabriclab.numerics.dtypes import Array
from fabriclab.transport.recovery import is_time_to_complain
from fabriclab.transport.rto import RtoEstimator

# With this many samples of a steady RTT, the timeout allows for next to no variation.
_SAMPLES_TO_SETTLE = 16
# Where a path is cut is not known, so it is taken to be half way. That is this much of an RTT from each end.
_RTTS_TO_THE_CUT = 1 / 4

_SILENCE = np.dtype(
    [
        ("flow", np.int64),
        ("connection", np.int64),
        ("since", np.float64),
        ("timeouts", np.int64),
        # How often it had measured its RTT by then, and for how long it would have gone on sending.
        ("samples", np.int64),
        ("time_left", np.float64),
        # When it next times out, or goes on if a probe has got through.
        ("due", np.float64),
        ("is_answered", bool),
        # Whether only some of its paths were silent, so that it was never quite stopped.
        ("had_other_paths", bool),
        # Whether frames have been lost. If they have only waited, it goes on as soon as they do.
        ("has_lost", bool),
        # The network of its first leg, and its relays. Parcels are sent again at once if the way changes.
        ("network", np.int64),
        ("relays", np.int64),
    ]
)


class Progress(NamedTuple):
    """How far some flows have got. Each array has an entry for each."""

    flows: Array
    ages: Array
    sent: Array
    # How long the rest would take to leave.
    times_left: Array


class Silences:
    """Those of one transfer. Flows are known by their indices in it."""

    def __init__(self) -> None:
        self._table: Array = np.empty(0, _SILENCE)
        self.flows = self._table["flow"]
        # The hops of a stream pass on only what has come whole, and so gain nothing from later frames.
        self.waits_for_each_frame = False
        # When the oldest began, and when the next probe is sent or answered.
        self.since = math.inf
        self.next_due = math.inf

    def _keep(self, table: Array) -> None:
        self._table = table
        self.flows = table["flow"]
        self.since = float(table["since"][~table["is_answered"]].min(initial=math.inf))
        self.next_due = float(table["due"].min(initial=math.inf))

    def review(self, routed: Routed, under_way: Progress, now: int, router: Router) -> None:
        """Called when the routes have changed, or more flows have started."""
        table = self._table
        flows = table["flow"]
        has_new_way = (routed.networks[flows] != table["network"]) | (routed.relays[flows] != table["relays"])
        table["has_lost"] |= routed.is_broken[flows]
        is_free = (routed.silent[flows] == NO_CONNECTION) & (has_new_way | ~table["has_lost"])
        table = table[~is_free]
        self._end_brief_ones(table, routed, now, router.connections)
        is_new = (routed.silent[under_way.flows] != NO_CONNECTION) & ~np.isin(under_way.flows, table["flow"])
        if is_new.any():
            fallen_silent = Progress(*(column[is_new] for column in under_way))
            table = np.concatenate([table, _new_silences(routed, fallen_silent, now, router)])
        self._keep(table)

    def _end_brief_ones(self, silences: Array, routed: Routed, now: int, connections: Connections) -> None:
        """An outage of less than an RTT leaves room in the window, and later frames then show the loss."""
        terms = connections.terms[connections.legs_of(silences["connection"]).kinds]
        lengths = now - silences["since"]
        is_mended = (routed.silent[silences["flow"]] == NO_CONNECTION) & (silences["timeouts"] == 0)
        is_brief = is_mended & ~silences["is_answered"] & (lengths < terms["rtt"])
        # Under go-back-N the first frame after the gap brings a NAK, and all are dropped until it is back.
        shown_after = np.maximum(lengths, np.where(terms["go_back_n"], 0, terms["reorder_allowance"]))
        is_shown = is_brief & (silences["time_left"] > shown_after)
        must_wait = terms["go_back_n"] | self.waits_for_each_frame
        resent_at = silences["since"] + shown_after + terms["rtt"]
        silences["is_answered"] |= is_shown
        silences["due"][is_shown] = np.where(must_wait, resent_at, now)[is_shown]
        # The rest of a tail arrives, and its acknowledgements start the timer again.
        is_tail = is_brief & ~is_shown & ~silences["had_other_paths"] & (silences["time_left"] > lengths)
        tails = silences[is_tail]
        silences["due"][is_tail] = _timeouts_of_tails(tails, connections)
        silences["had_other_paths"] |= is_tail

    def take_answered(self, now: int) -> tuple[Array, Array]:
        """The flows that go on now, and for how long each has been sending by paths that work."""
        is_over = self._table["is_answered"] & (self._table["due"] <= now)
        over = self._table[is_over]
        self._keep(self._table[~is_over])
        return over["flow"], np.where(over["had_other_paths"], now - over["since"], 0)

    def time_out(self, now: int, connections: Connections, route: Callable[[Array], Routed]) -> Array:
        """Sends the probes that are due, and gives the connections that complain to their managers."""
        places = np.flatnonzero(self._table["due"] <= now)
        due = self._table[places]
        due["timeouts"] += 1
        counts = list(filter(is_time_to_complain, set(due["timeouts"].tolist())))
        complains: Array = due["connection"][np.isin(due["timeouts"], counts)]
        connections.on_timeouts(due["connection"], due["timeouts"])
        silent = route(due["flow"]).silent
        due["is_answered"] = silent == NO_CONNECTION
        due["had_other_paths"] &= due["is_answered"]
        due["connection"] = np.where(due["is_answered"], due["connection"], silent)
        kinds = connections.kinds(*connections.ends_of(due["connection"]))
        waits = np.where(due["is_answered"], connections.terms["rtt"][kinds], _timeouts(due, connections))
        due["due"] = now + np.maximum(1, waits)
        self._table[places] = due
        self._keep(self._table)
        return complains

    def unanswered_since(self, time: float) -> tuple[Array, Array]:
        """The flows that have been silent since then or longer, and their connections."""
        table = self._table
        chosen = table[(table["since"] <= time) & ~table["is_answered"]]
        return chosen["flow"], chosen["connection"]

    def wait_again(self, flows: Array, now: int) -> None:
        """Their connections have given up, and they may be sent by others."""
        self._table["since"][np.isin(self.flows, flows)] = now
        self._keep(self._table)


def _new_silences(routed: Routed, progress: Progress, now: int, router: Router) -> Array:
    connections = router.connections
    flows = progress.flows
    new = np.zeros(len(flows), _SILENCE)
    new["flow"] = flows
    new["connection"] = routed.silent[flows]
    new["since"] = now
    new["time_left"] = progress.times_left
    new["has_lost"] = routed.is_broken[flows]
    new["network"] = routed.networks[flows]
    new["relays"] = routed.relays[flows]
    new["had_other_paths"] = router.have_other_paths(new["connection"])
    terms = connections.terms[connections.legs_of(new["connection"]).kinds]
    # The acknowledgements that are past the cut still come. Each is a sample, and starts the timer again.
    to_the_cut = _RTTS_TO_THE_CUT * terms["rtt"]
    answered_for = np.maximum(0, progress.ages + to_the_cut - terms["rtt"])
    acknowledged = progress.sent * answered_for / np.maximum(1, progress.ages)
    samples = np.ceil(acknowledged / (terms["frames_per_ack"] * terms["mtu"]))
    new["samples"] = np.minimum(samples, _SAMPLES_TO_SETTLE)
    timer_starts = np.where(answered_for > 0, now + to_the_cut, now - progress.ages)
    is_shown = progress.times_left > terms["reorder_allowance"]
    with_other_paths = np.where(
        is_shown, now + terms["reorder_allowance"], _timeouts_of_tails(new, connections)
    )
    new["due"] = np.where(
        new["had_other_paths"], with_other_paths, timer_starts + _timeouts(new, connections)
    )
    return new


def _timeouts_of_tails(silences: Array, connections: Connections) -> Array:
    """When each times out if it sends all that it has left, and hears of some of the last frames."""
    terms = connections.terms[connections.legs_of(silences["connection"]).kinds]
    # The last frames seldom fill an acknowledgement, so the receiver holds that back for an RTT.
    held_back = np.where(terms["frames_per_ack"] > 1, terms["rtt"], 0)
    last_heard = silences["since"] + silences["time_left"] + terms["rtt"] + held_back
    times: Array = last_heard + _timeouts(silences, connections)
    return times


def _timeouts(silences: Array, connections: Connections) -> Array:
    """How long each waits for its next timeout."""
    kinds = connections.kinds(*connections.ends_of(silences["connection"]))
    waits = np.zeros(len(silences))
    cases = np.array([kinds, silences["timeouts"], silences["samples"]]).T
    for case in set(map(tuple, cases.tolist())):
        kind, backoffs, samples = case
        settings = connections.settings[kind]
        estimator = RtoEstimator(settings, settings.least_timeout)
        for _ in range(samples):
            estimator.sample(settings.rtt_ps)
        estimator.backoffs = backoffs
        waits[(cases == case).all(axis=1)] = estimator.timeout()
    return waits
