"""The least bandwidth between two halves of the xPUs.

The cut between two given halves is exact. Finding the worst halves is NP-hard, so beyond a few xPUs
only those that the shape suggests are tried.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass

import networkx as nx

from fabriclab.orchestrator.topology.analysis.cabling import attachments_of, cables_of
from fabriclab.orchestrator.topology.loading.load import Topology

_MOST_XPUS_TO_TRY_EVERY_HALF = 12
# The nodes that stand for the two halves in the graph of a cut. No address is negative.
_ONE_HALF = -1
_OTHER_HALF = -2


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
    attachments = attachments_of(wiring)[:xpus]
    rate_between: Counter[tuple[int, int]] = Counter()
    rate_at: Counter[int] = Counter()
    for cable in cables_of(wiring):
        ends = wiring.ends(cable)
        if not any(map(wiring.is_spare, ends)):
            rate = min(link.rate for link in topology.links_of(cable))
            rate_between[ends] += rate
            for end in ends:
                rate_at[end] += rate
    tries_every_half = xpus <= _MOST_XPUS_TO_TRY_EVERY_HALF
    if tries_every_half:
        halves = _every_half(xpus)
    else:
        halves = _likely_halves(topology, xpu_rates=[rate_at[address] for address in attachments])
    rate, half = min((_cut_rate(rate_between, attachments, half), half) for half in halves)
    return Bisection(rate=rate, half=list(half), tried_every_half=tries_every_half)


def _every_half(xpus: int) -> set[tuple[int, ...]]:
    halves = itertools.combinations(range(xpus), xpus // 2)
    if xpus % 2:
        return set(halves)
    # Of two equal halves, the one with xpu0 stands for both.
    return {half for half in halves if 0 in half}


def _likely_halves(topology: Topology, xpu_rates: list[int]) -> set[tuple[int, ...]]:
    """Lines the xPUs up in several ways, and cuts each line in the middle."""
    xpus = range(len(xpu_rates))
    orders = [
        list(xpus),
        sorted(xpus, key=xpu_rates.__getitem__),
        sorted(xpus, key=topology.wiring.domain_of.__getitem__),
        *topology.shape.bisection_orders(),
    ]
    return {tuple(sorted(order[: len(xpus) // 2])) for order in orders}


def _cut_rate(rate_between: Counter[tuple[int, int]], attachments: list[int], half: tuple[int, ...]) -> int:
    """The maximum flow between this half and the other, which equals their minimum cut.

    Each half is merged into one node, so no flow passes through a NIC, and a switch can fall on either side.
    """
    node_of = dict.fromkeys(attachments, _OTHER_HALF) | {attachments[xpu]: _ONE_HALF for xpu in half}
    merged: Counter[tuple[int, int]] = Counter()
    for ends, rate in rate_between.items():
        one, other = sorted(node_of.get(end, end) for end in ends)
        if one != other:
            merged[one, other] += rate
    graph: nx.Graph[int] = nx.Graph()
    graph.add_weighted_edges_from(((*ends, rate) for ends, rate in merged.items()), weight="capacity")
    return int(nx.maximum_flow_value(graph, _ONE_HALF, _OTHER_HALF))
