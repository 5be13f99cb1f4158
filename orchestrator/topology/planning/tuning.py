"""The figures by which algorithms are chosen."""

from __future__ import annotations

from fabriclab.core.units import US
from fabriclab.model.settings import Tuning
from fabriclab.nodes.collectives.automatic import FabricFacts
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of

_TCP_KERNEL_LATENCY = 10 * US


def kernel_latency(topology: Topology) -> int:
    keys = topology.keys.transport
    return (
        _TCP_KERNEL_LATENCY * (keys.congestion == "tcp")
        if keys.kernel_latency is None
        else keys.kernel_latency
    )


def tuning_of(topology: Topology) -> Tuning:
    host = topology.keys.host
    switches = topology.switches.values()
    least = min((each.reduce_efficiency for each in switches if each.reduce_slots), default=1)
    return Tuning(
        engine_efficiency=least if least < 1 or host.offload_cost else None,
        host_latency=2 * (host.latency + kernel_latency(topology)),
        has_step_cost=host.step_cost > 0,
    )


def facts_of(topology: Topology) -> FabricFacts:
    wiring = topology.wiring
    return FabricFacts(
        paths=path_map_of(topology),
        engines=topology.engines,
        domain_of=wiring.domain_of,
        has_scale_up=wiring.has_scale_up,
        tuning=tuning_of(topology),
    )
