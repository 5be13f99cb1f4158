"""The least bandwidth between two halves of the xPUs.

The cut between two given halves is exact. Finding the worst halves is NP-hard, so beyond a few xPUs
only those that the shape suggests are tried.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass

import networkx as nx

from fabriclab.model.addresses import NetworkId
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


def bisection_of(topology: Topology, network: NetworkId | None = None) -> Bisection | None:
    """Over one network, or by default over all. A scale-up network by itself is cut in its first domain.

    It is None for a lone xPU. Spares are in neither half.
    """
    wiring = topology.wiring
    xpus = wiring.xpus - wiring.spares
    if network is NetworkId.SCALE_UP:
        xpus = min(xpus, wiring.domain_of.count(0))
    if xpus < 2:
        return None
    attachments = attachments_of(wiring)
    xpu_at = {attachments[nic]: xpu for xpu in range(xpus) for nic in wiring.nics_of(xpu)}
    left_out = {nic for xpu in range(xpus, wiring.xpus) for nic in wiring.nics_of(xpu)}
    rate_between: Counter[tuple[int, int]] = Counter()
    xpu_rates = [0] * xpus
    for cable in cables_of(wiring, network):
        ends = wiring.ends(cable)
        if left_out.isdisjoint(ends):
            rate = min(link.rate for link in topology.links_of(cable))
            rate_between[ends] += rate
            for end in ends:
                if end in xpu_at:
                    xpu_rates[xpu_at[end]] += rate
    tries_every_half = xpus <= _MOST_XPUS_TO_TRY_EVERY_HALF
    halves = _every_half(xpus) if tries_every_half else _likely_halves(topology, xpu_rates)
    rate, half = min((_cut_rate(rate_between, xpu_at, half), half) for half in halves)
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
        *([xpu for xpu in order if xpu in xpus] for order in topology.shape.bisection_orders()),
    ]
    return {tuple(sorted(order[: len(xpus) // 2])) for order in orders}


def _cut_rate(rate_between: Counter[tuple[int, int]], xpu_at: dict[int, int], half: tuple[int, ...]) -> int:
    """The maximum flow between this half and the other, which equals their minimum cut.

    Each half is merged into one node, so no flow passes through a NIC, and a switch can fall on either side.
    """
    members = set(half)
    node_of = {end: _ONE_HALF if xpu in members else _OTHER_HALF for end, xpu in xpu_at.items()}
    merged: Counter[tuple[int, int]] = Counter()
    for ends, rate in rate_between.items():
        one, other = sorted(node_of.get(end, end) for end in ends)
        if one != other:
            merged[one, other] += rate
    # A switch that is cabled to no other passes the lesser of what it has to each half. A pod has thousands.
    in_the_graph = {end for one, other in merged if one >= 0 for end in (one, other)} | {_ONE_HALF}
    lone_switches = {other for _, other in merged} - in_the_graph
    passed = sum(min(merged[_ONE_HALF, switch], merged[_OTHER_HALF, switch]) for switch in lone_switches)
    graph: nx.Graph[int] = nx.Graph()
    graph.add_nodes_from([_ONE_HALF, _OTHER_HALF])
    edges = ((one, other, rate) for (one, other), rate in merged.items() if other in in_the_graph)
    graph.add_weighted_edges_from(edges, weight="capacity")
    return passed + int(nx.maximum_flow_value(graph, _ONE_HALF, _OTHER_HALF))
