"""The plan of a run: what each device is told, and the lookahead of each channel, which the clock needs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.core.units import US, wire_time
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of, reverse_of
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.path_map import PathMap
from fabriclab.model.reach import connectivity_of
from fabriclab.model.route_costs import DOWN_COST
from fabriclab.model.routes import Routing
from fabriclab.model.settings import (
    FabricPlan,
    FlowControl,
    LinkLayer,
    LinkSettings,
    ManagerSettings,
    NetworkPlan,
    NicPlan,
    PortPlan,
    Routes,
    SwitchPlan,
    SwitchSettings,
    TrafficClass,
    XpuPlan,
)
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.host_links import HostLinks
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.orchestrator.topology.planning.marking import DefaultMarking
from fabriclab.orchestrator.topology.planning.nccl import nccl_of, software_of
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of, rates_to_weigh
from fabriclab.orchestrator.topology.planning.transport_defaults import transport_settings
from fabriclab.orchestrator.topology.planning.tuning import tuning_of
from fabriclab.orchestrator.topology.shapes.entries import SHAPE_KINDS
from fabriclab.runtime.protocol import Plan
from fabriclab.transport.congestion.choice import wants_marks
from fabriclab.transport.negotiation import controllers_in_use

# The defaults of `manager.detect` and `manager.converge`. Each is also at most a small share of
# `transport.give_up`, so that the manager's own delays never decide whether a peer is given up on.
_DETECT = 10 * US
_CONVERGE = 20 * US
_MANAGER_DELAYS_TO_GIVE_UP = 32
# For the NIC of a lone xPU, which has no cable to go by.
_LONE_NIC_RATE = 400 * 10**9
# The sum of many fast cables must still fit a 64-bit integer in a message.
_MAX_NIC_RATE = 2**62
# A script's sizes are not known beforehand, so its steps are taken to be large.
_BYTES_OF_A_SCRIPT = 2**30


class ChannelLookahead(NamedTuple):
    channel: int
    # These two are device numbers.
    sender: int
    receiver: int
    # The least time, in picoseconds and above 0, from the sender's sending anything until it arrives.
    lookahead: int


class Blueprint:
    """`fabric` is what all devices are told alike, and `devices` what each is told of itself."""

    def __init__(
        self, topology: Topology, seed: int, job_set: JobSet | None = None, fidelity: Fidelity = Fidelity.FULL
    ) -> None:
        """The figures that hold fabric-wide follow from the paths that the jobs use, or else from all."""
        self._topology = topology
        self._wiring = topology.wiring
        self._fidelity = fidelity
        self._blank_bytes = _bytes_for_large_bursts(job_set) if job_set and fidelity is Fidelity.TIMING else 0
        costs = dict.fromkeys(topology.survey.shut, DOWN_COST)
        self.routing = Routing(topology.wiring, costs, rates=rates_to_weigh(topology))
        self._link_variants = _link_variants(topology)
        wiring = topology.wiring
        self._nic_rates = [self._nic_rate(nic) for nic in wiring.nics]
        self.host_links = HostLinks(topology, self._nic_rates)

        xpus_in_use = tuple(range(wiring.xpus)) if job_set is None else job_set.xpus_in_use
        self.fabric = self._fabric_plan(seed, job_set, xpus_in_use)
        # The rest are by network.
        self._link_layers = [
            LinkLayers(topology, network.id, network.transport.bursts.largest_of_all)
            for network in self.fabric.networks
        ]
        self.managers = [self._manager_settings(network, xpus_in_use) for network in self.fabric.networks]

    @functools.cached_property
    def devices(self) -> list[Plan]:
        """By device number. In a run of flows they only name the devices, and have no ports or routes."""
        return list(self._device_plans())

    @functools.cached_property
    def _default_markings(self) -> list[DefaultMarking | None]:
        return [self._default_marking(network) for network in self.fabric.networks]

    def link_layer_of(self, channel: int) -> LinkLayer | None:
        return self._link_layers[self._wiring.network_of(self._wiring.sender(channel))].of(channel)

    def xoff_threshold(self, address: int, settings: SwitchSettings) -> int:
        """PFC's threshold in a switch that a fault has given these settings."""
        return self._link_layers[self._wiring.network_of(address)].xoff_threshold(address, settings)

    def channel_lookaheads(self, *, with_loads: bool) -> Iterator[ChannelLookahead]:
        """Computes the lookahead of every cable and host link, which must hold under every fault.

        `with_loads` says that the job may use loads and stores, which cross a host link faster than DMA does.
        """
        wiring = self._wiring
        latencies = self._topology.switch_latencies()
        for channel, variants in enumerate(self._link_variants):
            receiver = wiring.receiver(channel)
            of_firmware = set(self._topology.fleet.possible_links(channel)) - {variants[0]}
            pipeline = min(latencies.get(receiver, [0]))
            yield ChannelLookahead(
                channel=channel,
                sender=wiring.device_number(wiring.sender(channel)),
                receiver=wiring.device_number(receiver),
                lookahead=self._least_time_on_the_wire(channel, [*variants, *of_firmware]) + pipeline,
            )
        for address in wiring.nics:
            xpu = wiring.xpu_of(address)
            nic = wiring.device_number(address)
            to_nic, to_xpu = wiring.host_channels(address)
            for channel, sender, receiver in ((to_nic, xpu, nic), (to_xpu, nic, xpu)):
                lookahead = self.host_links.lookahead(channel, with_loads=with_loads)
                yield ChannelLookahead(channel=channel, sender=sender, receiver=receiver, lookahead=lookahead)

    def _least_time_on_the_wire(self, channel: int, variants: list[LinkSettings]) -> int:
        """That of a bare header. Overlapping faults can mix one's delay with another's rate or optics."""
        delay = min(link.delay for link in variants)
        serialisation = wire_time(
            self._topology.keys_at(channel).transport.header, max(link.rate for link in variants)
        )
        faults = len(variants) - 1
        # Mixed from several faults, the latency of optics and FEC could be less than under any one of them.
        latency = min(link.latency for link in variants) if faults <= 1 else 0
        return delay + serialisation + latency

    def _fabric_plan(self, seed: int, job_set: JobSet | None, xpus_in_use: tuple[int, ...]) -> FabricPlan:
        topology = self._topology
        wiring = self._wiring
        path_map = path_map_of(topology)
        classes = [
            TrafficClass(priority=each.priority, weight=each.weight) for each in topology.keys.qos.classes
        ]
        jobs = job_set.jobs if job_set else []
        return FabricPlan(
            seed=seed,
            xpus=wiring.xpus,
            nic_count=wiring.nic_count,
            first_scale_out_switch=wiring.first_scale_out_switch,
            networks=[self._network_plan(network, path_map, xpus_in_use) for network in wiring.network_ids],
            path_map=path_map,
            site_of=self.routing.site_of,
            engines=topology.engines,
            classes=classes or [TrafficClass(priority=0, weight=1)],
            class_of={nic: each for xpu, each in topology.class_of.items() for nic in wiring.nics_of(xpu)},
            domain_of=wiring.domain_of,
            server_of=wiring.server_of,
            inner_domain_of=wiring.inner_domain_of,
            has_scale_up=wiring.has_scale_up,
            abilities=topology.survey.abilities,
            fidelity=self._fidelity,
            nccl=nccl_of(topology),
            watched=topology.watched,
            background=frozenset(xpu for job in jobs if job.background for xpu in job.xpus),
        )

    def _network_plan(
        self, network: NetworkId, path_map: PathMap, xpus_in_use: tuple[int, ...]
    ) -> NetworkPlan:
        topology = self._topology
        wiring = self._wiring
        keys = topology.keys_of(network)
        nics = [wiring.nic_of(xpu, network) for xpu in xpus_in_use]
        transport = transport_settings(
            topology,
            network,
            path_map,
            variants=self._link_variants,
            nics=nics,
            nic_rate=max(self._nic_rates[nic] for nic in nics),
            blank_bytes=self._blank_bytes,
        )
        return NetworkPlan(
            id=network,
            transport=transport,
            lanes=keys.qos.lanes or self._virtual_lanes_needed(network, path_map),
            software=software_of(topology, network),
            tuning=tuning_of(topology, network),
            connectivity=connectivity_of(wiring, network, topology.survey.shut)
            if wiring.has_relays
            else None,
        )

    def _virtual_lanes_needed(self, network: NetworkId, path_map: PathMap) -> int:
        """Enough that no lane has a cycle which PFC or credits could deadlock.

        Under up*/down* routing a frame changes lane at each valley of its path, and at most every other
        switch is one. One more lane is for detours.
        """
        shape = self._topology.keys_of(network).shape
        if shape is None or not SHAPE_KINDS[shape.kind].has_cycles:
            return 1
        if all(link.flow_control == FlowControl.NONE for link in self._topology.links_in(network)):
            return 1
        return path_map.worst_among(self._wiring.nics_in(network)).cables // 2 + 1

    def _manager_settings(self, network: NetworkPlan, xpus_in_use: tuple[int, ...]) -> ManagerSettings:
        keys = self._topology.keys_of(network.id).manager
        longest = network.transport.give_up // _MANAGER_DELAYS_TO_GIVE_UP
        return ManagerSettings(
            network=network.id,
            detect=min(_DETECT, longest) if keys.detect is None else keys.detect,
            converge=min(_CONVERGE, longest) if keys.converge is None else keys.converge,
            damping=keys.damping,
            xpus_in_use=xpus_in_use,
            sends_forwarding_tables=self._fidelity is not Fidelity.FLOW,
        )

    def _device_plans(self) -> Iterator[Plan]:
        """In the order of their device numbers."""
        wiring = self._wiring
        for xpu in range(wiring.xpus):
            host_links = []
            for nic in wiring.nics_of(xpu):
                to_nic, _ = wiring.host_channels(nic)
                host_links.append(self.host_links.plan(to_nic))
            yield XpuPlan(name=wiring.device_name(xpu), number=xpu, address=xpu, host_links=host_links)
        for nic in wiring.nics:
            _, to_xpu = wiring.host_channels(nic)
            yield NicPlan(
                name=wiring.names[nic],
                number=wiring.device_number(nic),
                address=nic,
                host_link=self.host_links.plan(to_xpu),
                ports=self._port_plans(nic),
                routes=self._routes(nic),
            )
        for switch in wiring.switches:
            yield SwitchPlan(
                name=wiring.names[switch],
                number=wiring.device_number(switch),
                address=switch,
                settings=self._topology.switches[switch],
                ports=self._port_plans(switch),
                routes=self._routes(switch),
            )

    def _routes(self, address: int) -> Routes:
        return Routes({}, []) if self._fidelity is Fidelity.FLOW else self.routing.tables[address]

    def _port_plans(self, address: int) -> list[PortPlan]:
        if self._fidelity is Fidelity.FLOW:
            return []
        wiring = self._wiring
        link_layers = self._link_layers[wiring.network_of(address)]
        return [
            PortPlan(
                name=wiring.channel_name(channel),
                channel=channel,
                far_address=wiring.receiver(channel),
                settings=self._topology.links[channel],
                near_latency=self._pipeline(address),
                far_latency=self._pipeline(wiring.receiver(channel)),
                outgoing=link_layers.of(channel),
                incoming=link_layers.of(reverse_of(channel)),
                ecn=self._ecn_thresholds(channel),
            )
            for channel in wiring.channels_from(address)
        ]

    def _ecn_thresholds(self, channel: int) -> tuple[int, ...]:
        """Kmin and Kmax of the port that sends on this channel, or () if it does not mark."""
        sender = self._wiring.sender(channel)
        switch = self._topology.switches.get(sender)
        if switch is None:
            return ()
        if switch.ecn is not None:
            return switch.ecn
        marking = self._default_markings[self._wiring.network_of(sender)]
        return marking.thresholds(channel) if marking else ()

    def _default_marking(self, network: NetworkPlan) -> DefaultMarking | None:
        """None if no controller on this network wants marks."""
        abilities = self._topology.survey.abilities
        limited = [each for nic, each in abilities.items() if self._wiring.network_of(nic) is network.id]
        controllers = controllers_in_use(network.transport.congestion, limited)
        if not any(map(wants_marks, controllers)):
            return None
        return DefaultMarking(
            self._topology, self.fabric.path_map, self._link_layers[network.id], controllers
        )

    def _pipeline(self, address: int) -> int:
        """How long a frame that arrives here takes to reach a queue."""
        return self._topology.switches[address].latency if self._wiring.is_switch(address) else 0

    def _nic_rate(self, nic: int) -> int:
        """The rate of its cables together, each at the most that it ever has in either direction."""
        total = 0
        for cable in self._wiring.cables_at(nic):
            total += max(link.rate for channel in channels_of(cable) for link in self._link_variants[channel])
        return min(total or _LONE_NIC_RATE, _MAX_NIC_RATE)


def _bytes_for_large_bursts(job_set: JobSet) -> int:
    """0 where they would delay another job's short messages, or lift the limit of reserved slots."""
    job, *others = job_set.jobs
    if others or job.reservation.reduce_slots:
        return 0
    if job.runs_script:
        return _BYTES_OF_A_SCRIPT
    return round(job.program.payload_per_rank(job.ranks) or 0)


def _link_variants(topology: Topology) -> list[list[LinkSettings]]:
    """For each channel, its own settings and then those under each fault that changes it."""
    variants = [[link] for link in topology.links]
    for fault in topology.faults:
        if fault.changes:
            for channel in fault.channels:
                variants[channel].append(amended(topology.links[channel], fault.changes))
    for upgraded in topology.hardware_in_rollouts():
        for own, link, of_channel in zip(topology.links, upgraded.links, variants, strict=True):
            # Windows go by the fastest variant, and must be the same if the rollout is injected later.
            if link != own:
                of_channel.append(replace(link, rate=min(link.rate, own.rate)))
    return variants
