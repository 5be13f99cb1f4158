"""The flows that get no answer from their peers, and what their connections do about that.

Such a flow stands still. Its connection times out, backs off and probes, as in `transport.recovery`, and at
each timeout it may leave its path, as in `transport.paths`. The flow goes on an RTT after a probe has found a
path that works. So a repair, or the manager's new routes, help it only at its next probe.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fabriclab.flow.connections import NO_CONNECTION, Connections
from fabriclab.flow.router import Routed
from fabriclab.numerics.dtypes import Array
from fabriclab.transport.recovery import is_time_to_complain
from fabriclab.transport.rto import RtoEstimator

# A connection that has sent for this many RTTs has about this many samples of its RTT. Its timeout then
# allows for next to no variation.
_RTTS_TO_SETTLE = 3
_SAMPLES_TO_SETTLE = 16

_SILENCE = np.dtype(
    [
        ("flow", np.int64),
        ("connection", np.int64),
        ("since", np.float64),
        ("timeouts", np.int64),
        # Whether it was answered before it fell silent, and so has measured its RTT.
        ("has_samples", bool),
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


class Silences:
    """Those of one transfer. Flows are known by their indices in it."""

    def __init__(self) -> None:
        self._table: Array = np.empty(0, _SILENCE)
        self.flows = self._table["flow"]
        # When the oldest began, and when the next probe is sent or answered.
        self.since = math.inf
        self.next_due = math.inf

    def _keep(self, table: Array) -> None:
        self._table = table
        self.flows = table["flow"]
        self.since = float(table["since"][~table["is_answered"]].min(initial=math.inf))
        self.next_due = float(table["due"].min(initial=math.inf))

    def review(
        self, routed: Routed, under_way: Array, starts: Array, now: int, connections: Connections
    ) -> None:
        """Called when the routes have changed, or more flows have started. `starts` are by flow."""
        table = self._table
        flows = table["flow"]
        has_new_way = (routed.networks[flows] != table["network"]) | (routed.relays[flows] != table["relays"])
        table["has_lost"] |= routed.is_broken[flows]
        is_free = (routed.silent[flows] == NO_CONNECTION) & (has_new_way | ~table["has_lost"])
        table = table[~is_free]
        _end_brief_ones(table, routed, now, connections)
        silent = np.setdiff1d(under_way[routed.silent[under_way] != NO_CONNECTION], table["flow"])
        new = np.zeros(len(silent), _SILENCE)
        new["flow"] = silent
        new["connection"] = routed.silent[silent]
        new["since"] = now
        kinds = connections.kinds(*connections.ends_of(new["connection"]))
        new["has_samples"] = now - starts[silent] > _RTTS_TO_SETTLE * connections.terms["rtt"][kinds]
        new["due"] = now + _timeouts(new, connections)
        new["has_lost"] = routed.is_broken[silent]
        new["network"] = routed.networks[silent]
        new["relays"] = routed.relays[silent]
        self._keep(np.concatenate([table, new]))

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
        is_first = due["timeouts"] == 1
        was_silent = is_first & (route(due["flow"]).silent != NO_CONNECTION) if is_first.any() else is_first
        connections.on_timeouts(due["connection"], due["timeouts"])
        silent = route(due["flow"]).silent
        due["is_answered"] = silent == NO_CONNECTION
        due["had_other_paths"] = was_silent & due["is_answered"]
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


def _end_brief_ones(silences: Array, routed: Routed, now: int, connections: Connections) -> None:
    """An outage of less than an RTT leaves room in the window, and later frames then show the loss."""
    kinds = connections.kinds(*connections.ends_of(silences["connection"]))
    terms = connections.terms[kinds]
    is_mended = (routed.silent[silences["flow"]] == NO_CONNECTION) & (silences["timeouts"] == 0)
    is_brief = is_mended & ~silences["is_answered"] & (now - silences["since"] < terms["rtt"])
    silences["is_answered"] |= is_brief
    # Under go-back-N those later frames are thrown away too, until the NAK is back.
    silences["due"][is_brief] = now + np.where(terms["go_back_n"], terms["rtt"], 0)[is_brief]


def _timeouts(silences: Array, connections: Connections) -> Array:
    """How long each waits for its next timeout."""
    kinds = connections.kinds(*connections.ends_of(silences["connection"]))
    waits = np.zeros(len(silences))
    cases = np.array([kinds, silences["timeouts"], silences["has_samples"]]).T
    for case in set(map(tuple, cases.tolist())):
        kind, backoffs, has_samples = case
        settings = connections.settings[kind]
        estimator = RtoEstimator(settings, settings.least_timeout)
        if has_samples:
            for _ in range(_SAMPLES_TO_SETTLE):
                estimator.sample(settings.rtt_ps)
        estimator.backoffs = backoffs
        wait = estimator.timeout()
        if not backoffs and settings.path.is_multipath and not settings.keeps_to_one_port:
            # The frames that arrive by its other paths show the loss sooner.
            wait = min(wait, settings.reorder_allowance)
        waits[(cases == case).all(axis=1)] = wait
    return waits
