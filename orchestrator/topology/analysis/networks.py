"""What each of a fabric's networks has and gives by itself."""

from __future__ import annotations

from dataclasses import dataclass

from fabriclab.model.addresses import NetworkId
from fabriclab.orchestrator.topology.analysis.bill_of_materials import bill_of
from fabriclab.orchestrator.topology.analysis.bisection import bisection_of
from fabriclab.orchestrator.topology.analysis.cabling import domains_of
from fabriclab.orchestrator.topology.loading.load import Topology


@dataclass(frozen=True)
class NetworkSummary:
    name: str
    profile: str
    shape: str
    # The scale-out network counts as one.
    domains: int
    switches: int
    cables: int
    watts: float | None
    cost: float | None
    # Of a scale-up network, inside its first domain. None where there is only one xPU to divide.
    bisection_Gbps: float | None


def summaries_of(topology: Topology) -> list[NetworkSummary]:
    """Empty for a fabric of one network, whose figures are those of the whole."""
    wiring = topology.wiring
    scale_up = topology.keys.scale_up
    if not scale_up:
        return []
    kinds = [topology.keys.shape.kind, scale_up.shape.kind if scale_up.shape else "single-tier"]
    summaries = []
    for network, kind in zip(NetworkId, kinds, strict=True):
        total = bill_of(topology, network).total
        cut = bisection_of(topology, network)
        summary = NetworkSummary(
            name=network.title,
            profile=topology.keys_of(network).profile,
            shape=kind,
            domains=len(domains_of(wiring)) if network is NetworkId.SCALE_UP else 1,
            switches=len(wiring.switches_in(network)),
            cables=len(wiring.cables_in(network)),
            watts=total.watts,
            cost=total.cost,
            bisection_Gbps=cut.rate / 1e9 if cut else None,
        )
        summaries.append(summary)
    return summaries
