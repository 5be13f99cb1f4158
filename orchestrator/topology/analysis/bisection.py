"""The least bandwidth between two halves of the xPUs.

The cut between two given halves is exact. Finding the worst halves is NP-hard, so beyond a few xPUs
only those that the shape suggests are tried.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx

from fabriclab.orchestrator.topology.analysis.cabling import cables_of, homes_of
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.shapes.grids import most_even

_MOST_FOR_EVERY_HALF = 12
_ONE = -1
_OTHER = -2


@dataclass(frozen=True)
class Bisection:
    # In one direction, in bits a second.
    rate: int
    # The smaller half, if the count is odd.
    half: list[int]
    tried_every_half: bool


def bisection_of(topology: Topology) -> Bisection | None:
    """None for a lone xPU. Spares are in neither half."""
    wiring = topology.wiring
    xpus = wiring.xpus - wiring.spares
    if xpus < 2:
        return None
    homes = homes_of(wiring)[:xpus]
    rates: Counter[tuple[int, int]] = Counter()
    at: Counter[int] = Counter()
    for cable in cables_of(wiring):
        ends = wiring.ends(cable)
        if not any(xpus <= end < wiring.xpus for end in ends):
            rate = min(link.rate for link in topology.links[2 * cable : 2 * cable + 2])
            rates[ends] += rate
            at.update(dict.fromkeys(ends, rate))
    halves: list[tuple[int, ...]]
    if is_small := xpus <= _MOST_FOR_EVERY_HALF:
        # Of two equal halves, the one with xpu0 stands for both.
        halves = [half for half in itertools.combinations(range(xpus), xpus // 2) if xpus % 2 or 0 in half]
    else:
        orders = _orders(topology, [at[home] for home in homes])
        halves = list(dict.fromkeys(tuple(sorted(order[: xpus // 2])) for order in orders))
    rate, half = min((_cut(rates, homes, half), half) for half in halves)
    return Bisection(rate, list(half), is_small)


def _orders(topology: Topology, rates: list[int]) -> Iterator[list[int]]:
    """Ways to line the xPUs up, each to be cut in the middle."""
    xpus = range(len(rates))
    shape = topology.keys.shape
    yield list(xpus)
    yield sorted(xpus, key=rates.__getitem__)
    yield sorted(xpus, key=topology.wiring.domain_of.__getitem__)
    if shape.kind == "rail":
        yield sorted(xpus, key=lambda xpu: xpu % shape.xpus_per_host)
    if shape.kind in ("torus", "mesh"):
        dims = shape.dims or most_even(shape.xpus, shape.dimensions) or []
        places = [[xpu // math.prod(dims[:axis]) % size for xpu in xpus] for axis, size in enumerate(dims)]
        # An odd dimension leaves a layer to split, best across a torus's longest side or a mesh's shortest.
        rest = sorted(range(len(dims)), key=dims.__getitem__, reverse=shape.kind == "torus")
        for first in range(len(dims)):
            yield [
                xpu for *_, xpu in sorted(zip(*(places[axis] for axis in (first, *rest)), xpus, strict=True))
            ]


def _cut(rates: Counter[tuple[int, int]], homes: list[int], half: tuple[int, ...]) -> int:
    """Each half becomes one node, so no flow passes through a NIC, and a switch falls on either side."""
    side = dict.fromkeys(homes, _OTHER) | {homes[xpu]: _ONE for xpu in half}
    merged: Counter[tuple[int, int]] = Counter()
    for (first, second), rate in rates.items():
        one, other = sorted((side.get(first, first), side.get(second, second)))
        if one != other:
            merged[one, other] += rate
    graph: nx.Graph[int] = nx.Graph()
    graph.add_weighted_edges_from(((*ends, rate) for ends, rate in merged.items()), weight="capacity")
    return int(nx.maximum_flow_value(graph, _ONE, _OTHER))
