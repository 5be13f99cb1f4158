"""What `library: nccl` knows of a fabric. Like the real library, it goes by the plan and sees no faults."""

from __future__ import annotations

from collections import Counter

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of
from fabriclab.model.nccl import ByProtocol, Library, NcclAlgorithm, NcclCosts, NcclSettings, Nodes, Protocol
from fabriclab.model.settings import SoftwareCosts
from fabriclab.model.wiring import CableRole
from fabriclab.orchestrator.topology.keys.nccl_keys import AUTO, NcclFigures, bundled_beliefs, ceilings_of
from fabriclab.orchestrator.topology.loading.load import Topology


def nccl_of(topology: Topology) -> NcclSettings | None:
    if topology.keys.library is Library.NONE:
        return None
    keys = topology.keys.nccl
    ceilings = ceilings_of(keys.gpu)
    nodes = _nodes_of(topology)
    node_rate, nic_rate = _rates_of(topology, nodes)
    return NcclSettings(
        costs=costs_of(keys.figures(), topology),
        beliefs=bundled_beliefs(),
        ceilings=ceilings,
        nodes=nodes,
        node_rate=node_rate,
        nic_rate=nic_rate,
        has_nvls=ceilings.nvls_efficiency > 0 and _do_nodes_have_engines(topology, nodes),
        algorithm=None if keys.algorithm == AUTO else NcclAlgorithm(keys.algorithm),
        protocol=None if keys.protocol == AUTO else Protocol(keys.protocol),
        most_channels=keys.channels,
    )


def software_of(topology: Topology, network: NetworkId) -> SoftwareCosts:
    """What every call pays, and what the algorithms that are not the library's pay for their messages."""
    if topology.keys.library is Library.NONE:
        host = topology.keys_of(network).host
        return SoftwareCosts(
            call=host.call_cost,
            step=host.step_cost,
            offload=host.offload_cost,
            small_rate=host.small_rate or 0,
        )
    # Such an algorithm is taken to be written as well as the library's: in LL for few bytes, and in Simple
    # for many.
    keys = topology.keys.nccl
    costs = costs_of(keys.figures(), topology)
    return SoftwareCosts(
        call=costs.launch,
        step=costs.hop.simple + (costs.proxy.simple if network is NetworkId.SCALE_OUT else 0),
        offload=costs.nvls_start,
        small_rate=costs.channel_rate.ll * 2 * ceilings_of(keys.gpu).node_paths,
    )


def costs_of(figures: NcclFigures, topology: Topology) -> NcclCosts:
    proxy = ByProtocol(ll=figures.ll_proxy, ll128=figures.ll128_proxy, simple=figures.simple_proxy)
    return NcclCosts(
        launch=figures.launch,
        start=ByProtocol(ll=0, ll128=figures.ll128_start, simple=figures.simple_start),
        nvls_start=figures.nvls_start,
        hop=ByProtocol(ll=figures.ll_hop, ll128=figures.ll128_hop, simple=figures.simple_hop),
        proxy=proxy if topology.keys.host.proxy else ByProtocol(ll=0, ll128=0, simple=0),
        channel_rate=ByProtocol(ll=figures.ll_rate, ll128=figures.channel_rate, simple=figures.channel_rate),
    )


def _nodes_of(topology: Topology) -> Nodes:
    if topology.wiring.has_scale_up:
        return Nodes.OF_A_DOMAIN
    return Nodes.NONE if topology.keys.host.proxy else Nodes.ALL


def _rates_of(topology: Topology, nodes: Nodes) -> tuple[int, int]:
    """The first xPU stands for all. A link's `efficiency` is a loss that the library does not know of."""
    wiring = topology.wiring
    rates: Counter[bool] = Counter()
    for nic in wiring.nics_of(0):
        network = wiring.network_of(nic)
        transport = topology.keys_of(network).transport
        for channel in wiring.channels_from(nic):
            link = topology.links[channel]
            is_inside = (
                network is NetworkId.SCALE_UP or wiring.roles.get(cable_of(channel)) is CableRole.SCALE_UP
            )
            rates[is_inside] += round(
                link.rate * link.flit_share * transport.mtu / (transport.mtu + transport.header)
            )
    if nodes is not Nodes.OF_A_DOMAIN:
        return rates.total(), rates.total()
    # An xPU that is alone in its domain, or in its fabric, has only one of the two.
    return rates[True] or rates[False], rates[False] or rates[True]


def _do_nodes_have_engines(topology: Topology, nodes: Nodes) -> bool:
    wiring = topology.wiring
    if nodes is Nodes.ALL:
        return bool(topology.trees_among(range(wiring.xpus)))
    if not wiring.has_two_networks:
        return False
    largest, _ = Counter(wiring.domain_of).most_common(1)[0]
    members = [xpu for xpu, domain in enumerate(wiring.domain_of) if domain == largest]
    do_all_reduce = all(switch.reduce_slots for switch in topology.switches_in(NetworkId.SCALE_UP))
    return do_all_reduce and bool(topology.trees_among(members))
