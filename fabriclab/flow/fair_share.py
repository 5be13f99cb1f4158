"""Max-min fair rates, by progressive filling.

All flows speed up together. When a channel is full, the flows that cross it stay at their rates, and the
others go on. Done literally, that takes a round for each different rate. But a channel's fair share can only
rise as other channels fill. So a channel whose flows are all held to its share, and to no lower one
elsewhere, is certain to be their bottleneck, and every such channel is settled in the same round.

Classes of a higher priority are filled first. Classes of one priority share a channel by their weights.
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


def fair_rates(
    crossings: Crossings, capacities: Array, limits: Array, class_of: Array, classes: Sequence[TrafficClass]
) -> Array:
    """`capacities` are by the channels of `crossings`. Each flow has its own limit, and a class's index."""
    present = np.flatnonzero(np.bincount(class_of)).tolist()
    if len(present) == 1:
        return _fill(crossings, crossings.rows, capacities.copy(), limits, weights=np.ones(len(limits)))
    rates = np.zeros(len(limits))
    spare = capacities.copy()
    for priority in sorted({classes[index].priority for index in present}, reverse=True):
        peers = {index: classes[index].weight for index in present if classes[index].priority == priority}
        chosen = np.isin(class_of, list(peers))
        rows = crossings.rows[chosen]
        weights = _flow_weights(crossings, rows, capacities, class_of[chosen], peers)
        rates[chosen] = _fill(crossings, rows, spare, limits[chosen], weights)
        spare[spare < _DUST * capacities] = 0
    return rates


def _fill(crossings: Crossings, rows: Array, spare: Array, limits: Array, weights: Array) -> Array:
    """Takes the rates that it gives out of `spare`. A flow's rate is its weight times a common level."""
    rates = np.zeros(len(rows))
    flows = np.arange(len(rows))
    while len(flows):
        demand = crossings.loads(weights, rows)
        channel_levels = np.divide(spare, demand, out=np.full(len(spare), np.inf), where=demand > 0)
        on_path = crossings.least_on_path(channel_levels, rows)
        own_levels = limits / weights
        levels = np.minimum(on_path, own_levels)
        is_bottleneck = crossings.least_of_flows(levels, rows) >= channel_levels * (1 - _TOLERANCE)
        bottleneck_levels = np.where(is_bottleneck, channel_levels, np.inf)
        is_settled = (own_levels <= on_path) | np.isfinite(crossings.least_on_path(bottleneck_levels, rows))
        settled_rates = np.where(is_settled, levels * weights, 0)
        rates[flows] = settled_rates
        np.maximum(spare - crossings.loads(settled_rates, rows), 0, out=spare)
        rest = ~is_settled
        flows = flows[rest]
        rows = np.asfortranarray(rows[rest])
        weights = weights[rest]
        limits = limits[rest]
    return rates


def _flow_weights(
    crossings: Crossings, rows: Array, capacities: Array, class_of: Array, class_weights: dict[int, int]
) -> Array:
    """A class's weight is split among its flows on the most crowded channel where they meet another."""
    demands = {index: crossings.loads(np.where(class_of == index, 1.0, 0), rows) for index in class_weights}
    is_contested = sum(np.sign(demand) for demand in demands.values()) > 1
    weights = np.ones(len(rows))
    for index, demand in demands.items():
        shares = np.divide(
            capacities, demand, out=np.full(len(demand), np.inf), where=is_contested & (demand > 0)
        )
        own = class_of == index
        least_share = crossings.least_on_path(shares, rows[own])
        meets_another = np.isfinite(least_share) & (least_share > 0)
        weights[own] = class_weights[index] * np.where(meets_another, least_share, 1)
    return weights
