"""What each device is told, and the least time that anything takes on each channel."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.core.abilities import EVERY_ABILITY, agreed
from fabriclab.core.settings import (
    MAX_WINDOW_FRAMES,
    SPARE_WINDOW_FRAMES,
    Abilities,
    FabricPlan,
    HostSettings,
    LinkSettings,
    ManagerSettings,
    NicPlan,
    PortPlan,
    SoftwareCosts,
    SwitchPlan,
    SwitchSettings,
    TrafficClass,
    TransportSettings,
    XpuPlan,
)
from fabriclab.core.units import MAX_TIME, MS, SECOND, US, wire_time
from fabriclab.orchestrator.manager.costs import DOWN_COST
from fabriclab.orchestrator.topology.bursts import largest_burst, largest_chunk, least_bursts
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.orchestrator.topology.lossless import LinkLayers
from fabriclab.orchestrator.topology.optics import amended
from fabriclab.orchestrator.topology.routes import Routing
from fabriclab.orchestrator.topology.tuning import kernel_latency, tuning_of
from fabriclab.runtime.protocol import Plan

_LEAST_GIVE_UP = 10 * MS
_TCP_LEAST_TIMEOUT = MS
# Where marking starts, and where it is certain, in bandwidth-delay products.
_ECN_SHARES = (0.2, 0.8)
_DETECT, _CONVERGE = 10 * US, 20 * US
# For the NIC of a lone xPU, which has no cable to go by.
_IDLE_LINK = LinkSettings(rate=400 * 10**9, delay=0)


class Hop(NamedTuple):
    """A channel between two devices, by their numbers."""

    channel: int
    sender: int
    receiver: int
    least_latency: int


class Blueprint:
    def __init__(self, topology: Topology, seed: int) -> None:
        self._topology = topology
        self._wiring = wiring = topology.wiring
        shut = topology.survey.shut
        self._routing = Routing(wiring, dict.fromkeys(shut, DOWN_COST))
        # Timeouts and lanes go by the paths that are left, detours included.
        self._paths = Routing(wiring.recabled({}, without=shut)) if shut else self._routing
        # Every setting that a channel has at some time in the run. Overlapping faults mix them.
        self._variants = [[link] for link in topology.links]
        for fault in topology.faults:
            for channel in fault.channels if fault.changes else ():
                self._variants[channel].append(amended(topology.links[channel], fault.changes))
        self._nic_rates = [self._nic_rate(nic) for nic in range(wiring.xpus)]
        self._layers = LinkLayers(topology)
        host, kernel = (
            topology.keys.host,
            kernel_latency(topology),
        )
        load_latency = host.latency // 2 if host.load_latency is None else host.load_latency
        self._hosts = [
            HostSettings(host.rate or rate, host.latency + kernel, load_latency + kernel)
            for rate in self._nic_rates
        ]
        classes = [TrafficClass(each.priority, each.weight) for each in topology.keys.qos.classes]
        self.fabric = FabricPlan(
            seed,
            self._transport(),
            wiring.xpus,
            self._routing.site_of,
            topology.engines,
            classes or [TrafficClass(0, 1)],
            topology.class_of,
            topology.keys.qos.lanes or self._lanes_needed(),
            wiring.domain_of,
            wiring.has_scale_up,
            abilities=topology.survey.abilities,
            software=SoftwareCosts(host.call_cost, host.step_cost, host.offload_cost, host.small_rate or 0),
            tuning=tuning_of(topology),
        )
        kinds = {EVERY_ABILITY, *topology.survey.abilities.values()}
        pairs = itertools.product({Abilities(controllers=each.controllers) for each in kinds}, repeat=2)
        self._controllers = {agreed(self.fabric.transport, *pair).congestion for pair in pairs}
        self.devices = list(self._devices())
        self.manager = self._manager()

    def _lanes_needed(self) -> int:
        """A frame can change lane at every other switch. One more is for detours."""
        has_cycles = self._topology.keys.shape.kind in ("torus", "mesh")
        is_lossless = any(link.flow_control != "none" for link in self._topology.links)
        return self._paths.longest_path // 2 + 1 if has_cycles and is_lossless else 1

    def _switch(self, address: int) -> SwitchSettings:
        settings, transport = self._topology.switches[address], self.fabric.transport
        if settings.ecn is not None or self._controllers <= {"none", "hpcc", "rccc", "tcp"}:
            return settings
        rates = [self._topology.links[channel].rate for channel in self._wiring.channels_from(address)]
        product = statistics.median_low(rates or [0]) * transport.round_trip // (8 * SECOND)
        if transport.congestion == "nscc" and not transport.trims:
            # Its target is then a third higher. With every frame marked there, shares even out only slowly.
            product += product // 3
        return replace(
            settings, ecn=tuple(int(share * min(product, settings.buffer)) for share in _ECN_SHARES)
        )

    def _manager(self) -> ManagerSettings:
        # By default it is quick enough that its own delays never decide whether a peer is given up on.
        keys, share = self._topology.keys.manager, self.fabric.transport.give_up // 32
        return ManagerSettings(
            min(_DETECT, share) if keys.detect is None else keys.detect,
            min(_CONVERGE, share) if keys.converge is None else keys.converge,
            keys.damping,
        )

    def hops(self, with_loads: bool) -> Iterator[Hop]:
        wiring, header = self._wiring, self.fabric.transport.header
        for channel, variants in enumerate(self._variants):
            sender, receiver = wiring.sender(channel), wiring.receiver(channel)
            # Overlapping faults can mix one's delay with another's optics.
            least = (
                min(link.delay for link in variants)
                + min(link.latency for link in variants) * (len(variants) <= 2)
                + wire_time(header, max(link.rate for link in variants))
            )
            numbers = wiring.device_number(sender), wiring.device_number(receiver)
            yield Hop(channel, *numbers, least + self._pipeline(receiver))
        for xpu, host in enumerate(self._hosts):
            channel, nic = self._host_channel(xpu), wiring.device_number(xpu)
            least = min(host.latency, host.load_latency if with_loads else host.latency) + 1
            yield Hop(channel, xpu, nic, least)
            yield Hop(channel ^ 1, nic, xpu, least)

    def _devices(self) -> Iterator[Plan]:
        wiring, tables = self._wiring, self._routing.tables
        for xpu, host in enumerate(self._hosts):
            yield XpuPlan(f"xpu{xpu}", xpu, xpu, self._host_channel(xpu), host)
        for address, name in enumerate(wiring.names):
            identity, ports = (name, wiring.device_number(address), address), self._ports(address)
            if address < wiring.xpus:
                channel = self._host_channel(address) ^ 1
                yield NicPlan(*identity, channel, self._hosts[address], ports, tables[address])
            else:
                yield SwitchPlan(*identity, self._switch(address), ports, tables[address])

    def _ports(self, address: int) -> list[PortPlan]:
        wiring, near = self._wiring, self._pipeline(address)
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
        return min(sum(fastest) or _IDLE_LINK.rate, 2**62)

    def _transport(self) -> TransportSettings:
        keys, links = self._topology.keys.transport, set(self._topology.links) or {_IDLE_LINK}
        frame, cables = keys.full_frame, self._paths.longest_path
        switches = self._topology.switches.values()
        pipeline = max((switch.latency for switch in switches), default=0)

        def round_trip(settings: set[LinkSettings], size: int, rate: int, cables: int = cables) -> int:
            one_way = cables * max(link.flight + link.jitter for link in settings) + (cables - 1) * pipeline
            return min(2 * one_way + cables * wire_time(size + keys.header, rate), MAX_TIME)

        # One and a half times what the path holds.
        frame_time = wire_time(frame, max(self._nic_rates))
        window = 3 * round_trip(links, frame, max(link.rate for link in links)) // (2 * frame_time)
        window = keys.window // keys.mtu if keys.window else window + SPARE_WINDOW_FRAMES
        # By default, never give up on a peer that is only behind full queues on the slowest link.
        ever = links.union(*self._variants)
        backlog = max((switch.buffer for switch in switches), default=frame)
        patience = 16 * round_trip(ever, backlog, min(link.rate for link in ever))
        usual_timeout = _TCP_LEAST_TIMEOUT * (keys.congestion == "tcp")
        least_timeout = usual_timeout if keys.least_timeout is None else keys.least_timeout
        give_up = keys.give_up or min(max(_LEAST_GIVE_UP, patience, 64 * least_timeout), MAX_TIME)
        slowest = min(link.rate for link in links)
        *shorter, idle = (round_trip(links, frame, slowest, count + 1) for count in range(cables))
        switches_choose = self._paths.has_choices(self._wiring.switches)
        several_paths = switches_choose or self._paths.has_choices(range(self._wiring.xpus))
        go_back_n = keys.recovery == "go-back-n"
        paths = keys.paths or ("ecmp" if go_back_n or keys.congestion == "tcp" else "spray")
        is_fixed = keys.window or keys.congestion != "none"
        burst = largest_burst(self._topology, window if is_fixed else None)
        return TransportSettings(
            mtu=keys.mtu,
            header=keys.header,
            window=min(window, MAX_WINDOW_FRAMES),
            window_rate=0 if keys.window else max(self._nic_rates),
            give_up=give_up,
            round_trip=idle,
            round_trips=(*shorter, idle),
            trims=any(switch.trim for switch in switches),
            reorder_allowance=2 * idle if several_paths and paths != "ecmp" else idle // 4,
            switches_choose=switches_choose,
            go_back_n=go_back_n,
            paths=paths,
            congestion=self._topology.controller or keys.congestion,
            telemetry=keys.congestion == "hpcc" if keys.telemetry is None else keys.telemetry,
            least_timeout=least_timeout,
            watchdog=self._topology.keys.qos.watchdog or max(1, give_up // 8),
            burst=burst,
            least_bursts=least_bursts(self._topology),
            reduce_burst=largest_chunk(self._topology, burst),
            frame_time=wire_time(frame, slowest),
        )
