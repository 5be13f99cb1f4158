"""What each device is told, and the least time that anything takes on each channel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fabriclab.core.units import US, wire_time
from fabriclab.model.job import FlowsProgram, Job
from fabriclab.model.negotiation import EVERY_ABILITY, agreed
from fabriclab.model.path_map import PathMap
from fabriclab.model.route_costs import DOWN_COST
from fabriclab.model.routes import Routing
from fabriclab.model.settings import (
    Abilities,
    FabricPlan,
    HostSettings,
    ManagerSettings,
    NicPlan,
    PortPlan,
    SoftwareCosts,
    SwitchPlan,
    TrafficClass,
    XpuPlan,
)
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.lossless import LinkLayers
from fabriclab.orchestrator.topology.planning.marking import DEAF_TO_MARKS, DefaultMarking
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.orchestrator.topology.planning.transport_defaults import transport_settings
from fabriclab.orchestrator.topology.planning.tuning import kernel_latency, tuning_of
from fabriclab.runtime.protocol import Plan

_DETECT = 10 * US
_CONVERGE = 20 * US
# For the NIC of a lone xPU, which has no cable to go by.
_LONE_NIC_RATE = 400 * 10**9


class ChannelLatency(NamedTuple):
    """A channel between two devices, by their numbers."""

    channel: int
    sender: int
    receiver: int
    least_latency: int


class Blueprint:
    def __init__(self, topology: Topology, seed: int, job: Job | None = None) -> None:
        """The figures that hold fabric-wide follow from the paths that the job uses, or else from all."""
        self._topology = topology
        self._wiring = wiring = topology.wiring
        shut = topology.survey.shut
        self._routing = Routing(wiring, dict.fromkeys(shut, DOWN_COST))
        # Every setting that a channel has at some time in the run. Overlapping faults mix them.
        self._variants = [[link] for link in topology.links]
        for fault in topology.faults:
            for channel in fault.channels if fault.changes else ():
                self._variants[channel].append(amended(topology.links[channel], fault.changes))
        self._nic_rates = [self._nic_rate(nic) for nic in range(wiring.xpus)]
        self._layers = LinkLayers(topology)
        host = topology.keys.host
        kernel = kernel_latency(topology)
        load_latency = host.latency // 2 if host.load_latency is None else host.load_latency
        self._hosts = [
            HostSettings(host.rate or rate, host.latency + kernel, load_latency + kernel)
            for rate in self._nic_rates
        ]
        classes = [TrafficClass(each.priority, each.weight) for each in topology.keys.qos.classes]
        path_map = path_map_of(topology)
        in_use = tuple(range(wiring.xpus)) if job is None else _xpus_in_use(job)
        tenants = job.tenants if job else []
        fastest_nic = max(self._nic_rates[xpu] for xpu in in_use)
        self.fabric = FabricPlan(
            seed,
            transport_settings(topology, path_map, self._variants, in_use, fastest_nic),
            path_map,
            wiring.xpus,
            self._routing.site_of,
            topology.engines,
            classes or [TrafficClass(0, 1)],
            topology.class_of,
            topology.keys.qos.lanes or self._lanes_needed(path_map),
            wiring.domain_of,
            wiring.has_scale_up,
            abilities=topology.survey.abilities,
            software=SoftwareCosts(host.call_cost, host.step_cost, host.offload_cost, host.small_rate or 0),
            tuning=tuning_of(topology),
            background=frozenset(xpu for each in tenants if each.background for xpu in each.xpus),
        )
        kinds = {EVERY_ABILITY, *topology.survey.abilities.values()}
        pairs = itertools.product({Abilities(controllers=each.controllers) for each in kinds}, repeat=2)
        self._controllers = {agreed(self.fabric.transport, *pair).congestion for pair in pairs}
        self.devices = list(self._devices())
        self.manager = self._manager(in_use)

    def _lanes_needed(self, path_map: PathMap) -> int:
        """A frame can change lane at every other switch. One more is for detours."""
        has_cycles = self._topology.keys.shape.kind in ("torus", "mesh")
        is_lossless = any(link.flow_control != "none" for link in self._topology.links)
        if not (has_cycles and is_lossless):
            return 1
        return path_map.worst_among(range(self._wiring.xpus)).cables // 2 + 1

    def _marking(self, channel: int) -> tuple[int, ...]:
        switch = self._topology.switches.get(self._wiring.sender(channel))
        if switch is not None and switch.ecn is not None:
            return switch.ecn
        if switch is None or self._controllers <= DEAF_TO_MARKS:
            return ()
        return self._default_marking.thresholds(channel)

    @functools.cached_property
    def _default_marking(self) -> DefaultMarking:
        return DefaultMarking(self._topology, self.fabric.path_map, self._layers, self._controllers)

    def _manager(self, xpus_in_use: tuple[int, ...]) -> ManagerSettings:
        # By default it is quick enough that its own delays never decide whether a peer is given up on.
        keys = self._topology.keys.manager
        share = self.fabric.transport.give_up // 32
        return ManagerSettings(
            min(_DETECT, share) if keys.detect is None else keys.detect,
            min(_CONVERGE, share) if keys.converge is None else keys.converge,
            keys.damping,
            xpus_in_use,
        )

    def hops(self, with_loads: bool) -> Iterator[ChannelLatency]:
        wiring = self._wiring
        header = self.fabric.transport.header
        for channel, variants in enumerate(self._variants):
            sender = wiring.sender(channel)
            receiver = wiring.receiver(channel)
            # Overlapping faults can mix one's delay with another's optics.
            least = (
                min(link.delay for link in variants)
                + min(link.latency for link in variants) * (len(variants) <= 2)
                + wire_time(header, max(link.rate for link in variants))
            )
            numbers = wiring.device_number(sender), wiring.device_number(receiver)
            yield ChannelLatency(channel, *numbers, least + self._pipeline(receiver))
        for xpu, host in enumerate(self._hosts):
            channel = self._host_channel(xpu)
            nic = wiring.device_number(xpu)
            least = min(host.latency, host.load_latency if with_loads else host.latency) + 1
            yield ChannelLatency(channel, xpu, nic, least)
            yield ChannelLatency(channel ^ 1, nic, xpu, least)

    def _devices(self) -> Iterator[Plan]:
        wiring = self._wiring
        tables = self._routing.tables
        for xpu, host in enumerate(self._hosts):
            yield XpuPlan(f"xpu{xpu}", xpu, xpu, self._host_channel(xpu), host)
        for address, name in enumerate(wiring.names):
            identity = (name, wiring.device_number(address), address)
            ports = self._ports(address)
            if address < wiring.xpus:
                channel = self._host_channel(address) ^ 1
                yield NicPlan(*identity, channel, self._hosts[address], ports, tables[address])
            else:
                yield SwitchPlan(*identity, self._topology.switches[address], ports, tables[address])

    def _ports(self, address: int) -> list[PortPlan]:
        wiring = self._wiring
        near = self._pipeline(address)
        return [
            PortPlan(
                wiring.channel_name(c),
                c,
                wiring.receiver(c),
                self._topology.links[c],
                near,
                self._pipeline(wiring.receiver(c)),
                self._layers.of(c),
                self._layers.of(c ^ 1),
                self._marking(c),
            )
            for c in wiring.channels_from(address)
        ]

    def _pipeline(self, address: int) -> int:
        return self._topology.switches[address].latency if address >= self._wiring.xpus else 0

    def _host_channel(self, xpu: int) -> int:
        return self._wiring.channels + 2 * xpu

    def _nic_rate(self, nic: int) -> int:
        fastest = (
            max(link.rate for link in self._variants[channel] + self._variants[channel ^ 1])
            for channel in self._wiring.channels_from(nic)
        )
        return min(sum(fastest) or _LONE_NIC_RATE, 2**62)


def _xpus_in_use(job: Job) -> tuple[int, ...]:
    xpus: set[int] = set()
    for tenant in job.tenants:
        program = tenant.job.program
        if isinstance(program, FlowsProgram) and program.flows:
            xpus.update(tenant.xpus[rank] for flow in program.flows for rank in (flow.src, flow.dst))
        else:
            xpus.update(tenant.xpus)
    return tuple(sorted(xpus))
