"""The figures of a fabric by which a collective's algorithm is chosen."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import Tuning
from fabriclab.nodes.collectives.automatic import FabricFacts
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.nccl import nccl_of, software_of
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.transport.congestion.choice import traits_of


def kernel_latency(topology: Topology, network: NetworkId) -> int:
    keys = topology.keys_of(network).transport
    if keys.kernel_latency is None:
        return traits_of(keys.congestion).kernel_latency
    return keys.kernel_latency


def tuning_of(topology: Topology, network: NetworkId) -> Tuning:
    host = topology.keys_of(network).host
    software = software_of(topology, network)
    switches = topology.switches_in(network)
    efficiency = min((each.reduce_efficiency for each in switches if each.reduce_slots), default=1)
    engines_have_a_price = efficiency < 1 or software.offload > 0
    return Tuning(
        engine_efficiency=efficiency if engines_have_a_price else None,
        host_latency=2 * (host.latency + kernel_latency(topology, network)),
        has_step_cost=software.step > 0,
    )


def facts_of(topology: Topology, members: Iterable[int]) -> FabricFacts:
    wiring = topology.wiring
    network = wiring.network_among(members)
    return FabricFacts(
        paths=path_map_of(topology),
        engines=topology.engines,
        network=network,
        domain_of=wiring.domains_in(network),
        has_scale_up=wiring.has_scale_up,
        has_relays=wiring.has_relays,
        nics=wiring.nics_in(network),
        tuning=tuning_of(topology, network),
        nccl=nccl_of(topology),
    )
