"""Max-min fair rates, by progressive filling.

All flows speed up together. When a channel is full, the flows that cross it stay at their rates, and the
others go on. Done literally, that takes a round for each different rate. But a channel's fair share can only
rise as other channels fill. So a channel whose flows are all held to its share, and to no lower one
elsewhere, is certain to be their bottleneck, and every such channel is settled in the same round.

Classes of a higher priority are filled first. Classes of one priority share each channel by their weights,
however many flows each has on it, and what one leaves goes to the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fabriclab.flow.segments import Crossings
from fabriclab.model.settings import TrafficClass
from fabriclab.numerics.dtypes import Array

# Fair shares that differ by less than this count as equal, which saves rounds.
_TOLERANCE = 1e-3
# What rounding leaves of a full channel must not pass for room.
_DUST = 1e-9
# Classes of one priority take turns to fill what the others leave, for at most this many rounds.
_MOST_ROUNDS = 32


def fair_rates(
    crossings: Crossings, capacities: Array, limits: Array, class_of: Array, classes: Sequence[TrafficClass]
) -> Array:
    """`capacities` are by the channels of `crossings`. Each flow has its own limit, and a class's index."""
    present = np.flatnonzero(np.bincount(class_of)).tolist() if len(classes) > 1 else [0]
    if len(present) == 1:
        return fill(crossings, crossings.rows, capacities, limits)
    rates = np.zeros(len(limits))
    spare = capacities
    for priority in sorted({classes[index].priority for index in present}, reverse=True):
        peers = [index for index in present if classes[index].priority == priority]
        members = [np.flatnonzero(class_of == index) for index in peers]
        weights = np.array([classes[index].weight for index in peers], np.float64)
        rates += _share_by_weight(crossings, spare, limits, members, weights)
        spare = capacities - crossings.loads(rates)
        spare[spare < _DUST * capacities] = 0
    return rates


def fill(crossings: Crossings, rows: Array, capacities: Array, limits: Array) -> Array:
    """The rates of the flows with these rows, which are all in one class."""
    spare = capacities
    rates = np.zeros(len(rows))
    flows = np.arange(len(rows))
    while True:
        demand = crossings.loads(None, rows)
        fair_shares = np.divide(spare, demand, out=np.full(len(spare), np.inf), where=demand > 0)
        on_path = crossings.least_on_path(fair_shares, rows)
        levels = np.minimum(on_path, limits)
        is_bottleneck = crossings.least_of_flows(levels, rows) >= fair_shares * (1 - _TOLERANCE)
        at_bottlenecks = crossings.least_on_path(np.where(is_bottleneck, fair_shares, np.inf), rows)
        is_settled = (limits <= on_path) | (at_bottlenecks < np.inf)
        rates[flows] = levels
        if is_settled.all():
            return rates
        spare = np.maximum(0, spare - crossings.loads(levels[is_settled], _only(rows, is_settled)))
        rest = ~is_settled
        flows = flows[rest]
        rows = _only(rows, rest)
        limits = limits[rest]


def _only(rows: Array, is_chosen: Array) -> Array:
    """It keeps each column together in memory, which is how they are read."""
    return rows.T.compress(is_chosen, axis=1).T


def _share_by_weight(
    crossings: Crossings, capacities: Array, limits: Array, members: list[Array], weights: Array
) -> Array:
    """The rates of the classes of one priority, and 0 for other flows. `members` has the flows of each."""
    rates = np.zeros(len(limits))
    rows = [np.asfortranarray(crossings.rows[flows]) for flows in members]
    # By class and channel. At first each class is taken to want all of every channel that it crosses.
    loads = np.array([np.where(crossings.loads(None, own) > 0, np.inf, 0) for own in rows])
    for _ in range(_MOST_ROUNDS if len(members) > 1 else 1):
        before = rates.copy()
        for index, flows in enumerate(members):
            allowance = _allowance(capacities, loads, weights, index)
            rates[flows] = fill(crossings, rows[index], allowance, limits[flows])
            loads[index] = crossings.loads(rates[flows], rows[index])
        if np.allclose(rates, before, rtol=_TOLERANCE, atol=0):
            break
    # If the rounds have run out, a class may not yet have given back what another has taken up again.
    total = loads.sum(axis=0)
    fits = np.divide(capacities, total, out=np.ones(len(total)), where=total > capacities)
    fitted: Array = rates * crossings.least_on_path(fits)
    return fitted


def _allowance(capacities: Array, loads: Array, weights: Array, index: int) -> Array:
    """What one class may have of each channel: its weight's share of all that modest classes leave."""
    others = np.delete(loads, index, axis=0)
    their_weights = np.delete(weights, index)[:, None]
    is_modest = np.zeros(others.shape, bool)
    while True:
        left = capacities - np.where(is_modest, others, 0).sum(axis=0)
        level = left / (weights[index] + np.where(is_modest, 0, their_weights).sum(axis=0))
        now_modest = is_modest | (others < their_weights * level)
        if np.array_equal(now_modest, is_modest):
            allowance: Array = weights[index] * level
            return allowance
        is_modest = now_modest
