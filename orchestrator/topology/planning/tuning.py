"""The figures of a fabric by which a collective's algorithm is chosen."""

from __future__ import annotations

from fabriclab.model.settings import Tuning
from fabriclab.nodes.collectives.automatic import FabricFacts
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.transport.congestion.choice import traits_of


def kernel_latency(topology: Topology) -> int:
    keys = topology.keys.transport
    if keys.kernel_latency is None:
        return traits_of(keys.congestion).kernel_latency
    return keys.kernel_latency


def tuning_of(topology: Topology) -> Tuning:
    host = topology.keys.host
    switches = topology.switches.values()
    efficiency = min((each.reduce_efficiency for each in switches if each.reduce_slots), default=1)
    engines_have_a_price = efficiency < 1 or host.offload_cost > 0
    return Tuning(
        engine_efficiency=efficiency if engines_have_a_price else None,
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
