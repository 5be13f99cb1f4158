"""The plan of a run: what each device is told, and the lookahead of each channel, which the clock needs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.core.units import US, wire_time
from fabriclab.model.channels import channels_of, reverse_of
from fabriclab.model.path_map import PathMap
from fabriclab.model.route_costs import DOWN_COST
from fabriclab.model.routes import Routing
from fabriclab.model.settings import (
    FabricPlan,
    FlowControl,
    HostSettings,
    LinkSettings,
    ManagerSettings,
    NicPlan,
    PortPlan,
    SoftwareCosts,
    SwitchPlan,
    TrafficClass,
    XpuPlan,
)
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.orchestrator.topology.planning.marking import DefaultMarking
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.orchestrator.topology.planning.transport_defaults import transport_settings
from fabriclab.orchestrator.topology.planning.tuning import kernel_latency, tuning_of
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


class ChannelLookahead(NamedTuple):
    channel: int
    # These two are device numbers.
    sender: int
    receiver: int
    # The least time, in picoseconds and above 0, from the sender's sending anything until it arrives.
    lookahead: int


class Blueprint:
    """`fabric` is what all devices are told alike, and `devices` what each is told of itself."""

    def __init__(self, topology: Topology, seed: int, job_set: JobSet | None = None) -> None:
        """The figures that hold fabric-wide follow from the paths that the jobs use, or else from all."""
        self._topology = topology
        self._wiring = topology.wiring
        self._routing = Routing(topology.wiring, dict.fromkeys(topology.survey.shut, DOWN_COST))
        self._link_variants = _link_variants(topology)
        self._link_layers = LinkLayers(topology)
        self._nic_rates = [self._nic_rate(nic) for nic in topology.wiring.nics]
        self._host_links = [self._host_link(rate) for rate in self._nic_rates]
        xpus_in_use = tuple(topology.wiring.nics) if job_set is None else job_set.xpus_in_use
        self.fabric = self._fabric_plan(seed, job_set, xpus_in_use)
        self._controllers = controllers_in_use(self.fabric.transport, topology.survey.abilities.values())
        self._marks_by_default = any(map(wants_marks, self._controllers))
        self.devices = list(self._device_plans())
        self.manager = self._manager_settings(xpus_in_use)

    def channel_lookaheads(self, *, with_loads: bool) -> Iterator[ChannelLookahead]:
        """Computes the lookahead of every cable and host link, which must hold under every fault.

        `with_loads` says that the job may use loads and stores, which cross a host link faster than DMA does.
        """
        wiring = self._wiring
        for channel, variants in enumerate(self._link_variants):
            receiver = wiring.receiver(channel)
            yield ChannelLookahead(
                channel=channel,
                sender=wiring.device_number(wiring.sender(channel)),
                receiver=wiring.device_number(receiver),
                lookahead=self._least_time_on_the_wire(variants) + self._pipeline(receiver),
            )
        for xpu, host_link in enumerate(self._host_links):
            latency = min(host_link.latency, host_link.load_latency) if with_loads else host_link.latency
            # Even the smallest message takes a picosecond to send.
            lookahead = latency + 1
            nic = wiring.device_number(xpu)
            to_nic, to_xpu = wiring.host_channels(xpu)
            yield ChannelLookahead(channel=to_nic, sender=xpu, receiver=nic, lookahead=lookahead)
            yield ChannelLookahead(channel=to_xpu, sender=nic, receiver=xpu, lookahead=lookahead)

    def _least_time_on_the_wire(self, variants: list[LinkSettings]) -> int:
        """That of a bare header. Overlapping faults can mix one's delay with another's rate or optics."""
        delay = min(link.delay for link in variants)
        serialisation = wire_time(self.fabric.transport.header, max(link.rate for link in variants))
        faults = len(variants) - 1
        # Mixed from several faults, the latency of optics and FEC could be less than under any one of them.
        latency = min(link.latency for link in variants) if faults <= 1 else 0
        return delay + serialisation + latency

    def _fabric_plan(self, seed: int, job_set: JobSet | None, xpus_in_use: tuple[int, ...]) -> FabricPlan:
        topology = self._topology
        host = topology.keys.host
        qos = topology.keys.qos
        path_map = path_map_of(topology)
        transport = transport_settings(
            topology,
            path_map,
            variants=self._link_variants,
            xpus=xpus_in_use,
            nic_rate=max(self._nic_rates[xpu] for xpu in xpus_in_use),
        )
        classes = [TrafficClass(priority=each.priority, weight=each.weight) for each in qos.classes]
        software = SoftwareCosts(
            call=host.call_cost,
            step=host.step_cost,
            offload=host.offload_cost,
            small_rate=host.small_rate or 0,
        )
        jobs = job_set.jobs if job_set else []
        return FabricPlan(
            seed=seed,
            transport=transport,
            path_map=path_map,
            xpus=self._wiring.xpus,
            site_of=self._routing.site_of,
            engines=topology.engines,
            classes=classes or [TrafficClass(priority=0, weight=1)],
            class_of=topology.class_of,
            lanes=qos.lanes or self._virtual_lanes_needed(path_map),
            domain_of=self._wiring.domain_of,
            has_scale_up=self._wiring.has_scale_up,
            abilities=topology.survey.abilities,
            software=software,
            tuning=tuning_of(topology),
            background=frozenset(xpu for job in jobs if job.background for xpu in job.xpus),
        )

    def _virtual_lanes_needed(self, path_map: PathMap) -> int:
        """Enough that no lane has a cycle which PFC or credits could deadlock.

        Under up*/down* routing a frame changes lane at each valley of its path, and at most every other
        switch is one. One more lane is for detours.
        """
        is_lossless = any(link.flow_control != FlowControl.NONE for link in self._topology.links)
        if not (self._topology.shape.has_cycles and is_lossless):
            return 1
        return path_map.worst_among(self._wiring.nics).cables // 2 + 1

    def _manager_settings(self, xpus_in_use: tuple[int, ...]) -> ManagerSettings:
        keys = self._topology.keys.manager
        longest = self.fabric.transport.give_up // _MANAGER_DELAYS_TO_GIVE_UP
        return ManagerSettings(
            detect=min(_DETECT, longest) if keys.detect is None else keys.detect,
            converge=min(_CONVERGE, longest) if keys.converge is None else keys.converge,
            damping=keys.damping,
            xpus_in_use=xpus_in_use,
        )

    def _device_plans(self) -> Iterator[Plan]:
        """In the order of their device numbers."""
        wiring = self._wiring
        for xpu, host_link in enumerate(self._host_links):
            to_nic, _ = wiring.host_channels(xpu)
            name = wiring.device_name(xpu)
            yield XpuPlan(name=name, number=xpu, address=xpu, host_channel=to_nic, host=host_link)
        for nic, host_link in enumerate(self._host_links):
            _, to_xpu = wiring.host_channels(nic)
            yield NicPlan(
                name=wiring.names[nic],
                number=wiring.device_number(nic),
                address=nic,
                host_channel=to_xpu,
                host=host_link,
                ports=self._port_plans(nic),
                routes=self._routing.tables[nic],
            )
        for switch in wiring.switches:
            yield SwitchPlan(
                name=wiring.names[switch],
                number=wiring.device_number(switch),
                address=switch,
                settings=self._topology.switches[switch],
                ports=self._port_plans(switch),
                routes=self._routing.tables[switch],
            )

    def _port_plans(self, address: int) -> list[PortPlan]:
        wiring = self._wiring
        return [
            PortPlan(
                name=wiring.channel_name(channel),
                channel=channel,
                far_address=wiring.receiver(channel),
                settings=self._topology.links[channel],
                near_latency=self._pipeline(address),
                far_latency=self._pipeline(wiring.receiver(channel)),
                outgoing=self._link_layers.of(channel),
                incoming=self._link_layers.of(reverse_of(channel)),
                ecn=self._ecn_thresholds(channel),
            )
            for channel in wiring.channels_from(address)
        ]

    def _ecn_thresholds(self, channel: int) -> tuple[int, ...]:
        """Kmin and Kmax of the port that sends on this channel, or () if it does not mark."""
        switch = self._topology.switches.get(self._wiring.sender(channel))
        if switch is None:
            return ()
        if switch.ecn is not None:
            return switch.ecn
        return self._default_marking.thresholds(channel) if self._marks_by_default else ()

    @functools.cached_property
    def _default_marking(self) -> DefaultMarking:
        return DefaultMarking(self._topology, self.fabric.path_map, self._link_layers, self._controllers)

    def _pipeline(self, address: int) -> int:
        """How long a frame that arrives here takes to reach a queue."""
        return self._topology.switches[address].latency if self._wiring.is_switch(address) else 0

    def _nic_rate(self, nic: int) -> int:
        """The rate of its cables together, each at the most that it ever has in either direction."""
        total = 0
        for cable in self._wiring.cables_at(nic):
            total += max(link.rate for channel in channels_of(cable) for link in self._link_variants[channel])
        return min(total or _LONE_NIC_RATE, _MAX_NIC_RATE)

    def _host_link(self, nic_rate: int) -> HostSettings:
        keys = self._topology.keys.host
        kernel = kernel_latency(self._topology)
        load_latency = keys.latency // 2 if keys.load_latency is None else keys.load_latency
        return HostSettings(
            rate=keys.rate or nic_rate, latency=keys.latency + kernel, load_latency=load_latency + kernel
        )


def _link_variants(topology: Topology) -> list[list[LinkSettings]]:
    """For each channel, its own settings and then those under each fault that changes it."""
    variants = [[link] for link in topology.links]
    for fault in topology.faults:
        if fault.changes:
            for channel in fault.channels:
                variants[channel].append(amended(topology.links[channel], fault.changes))
    return variants
