"""A store-and-forward, output-queued switch."""

from __future__ import annotations

from fabriclab.core.rng import stable_hash, stream
from fabriclab.link.lossless_port import make_port
from fabriclab.link.port import route_command
from fabriclab.model.device import Context, Runtime
from fabriclab.model.frames import Frame
from fabriclab.model.management import Command, DeviceSummary, LinkCommand, Miscompute, Notice
from fabriclab.model.readings import EcmpSpread, Reading
from fabriclab.model.settings import FabricPlan, SwitchPlan
from fabriclab.switchd.egress import Egress
from fabriclab.switchd.engine.engine import Engine

_FLOWS_REMEMBERED = 2**16


def _adding_rates(plan: SwitchPlan, fabric: FabricPlan) -> dict[int, int]:
    """By neighbour: a share of the payload that its slowest port brings. Empty if adding takes no time."""
    if plan.settings.reduce_efficiency == 1:
        return {}
    rates: dict[int, int] = {}
    for port in plan.ports:
        link = port.settings
        usable = link.usable_rate * (1 - (link.flit and link.flit_overhead / link.flit))
        payload = (
            plan.settings.reduce_efficiency * usable * fabric.transport.mtu / fabric.transport.full_frame
        )
        rate = max(1, round(payload))
        rates[port.far_address] = min(rate, rates.get(port.far_address, rate))
    return rates


class Switch:
    def __init__(self, runtime: Runtime, plan: SwitchPlan, fabric: FabricPlan) -> None:
        self._context = context = Context(runtime, plan, fabric)
        self.counters = context.counters
        self._address = plan.address
        self._routes = plan.routes
        self.ports = [make_port(context, index, port, self._receive) for index, port in enumerate(plan.ports)]
        draw = stream(fabric.seed, "switch", plan.name).random
        self.egresses = [
            Egress(context, plan.settings, port, planned.ecn, draw)
            for port, planned in zip(self.ports, plan.ports, strict=True)
        ]
        for port, egress in zip(self.ports, self.egresses, strict=True):
            port.feed_from(egress)
        self.engine = Engine(
            context, list(self.egresses), plan.routes, plan.settings.reduce_slots, _adding_rates(plan, fabric)
        )
        seed = plan.settings.hash_seed
        self._hash_seed = stable_hash(fabric.seed, plan.name) if seed is None else seed
        self._turns: dict[tuple[int, tuple[int, ...]], int] = {}
        self._port_of_flow: dict[tuple[int, int, int, tuple[int, ...]], int] = {}
        self._spreads: dict[tuple[int, ...], list[int]] = {}
        higher = {index for index, port in enumerate(plan.ports) if port.far_address > plan.address}
        self._to_higher = higher if fabric.lanes > 1 else set()

    def _receive(self, frame: Frame, ingress: int) -> None:
        if frame.checked_class and self._starves(frame.checked_class):
            frame.marked = True
        if frame.dst == self._address:
            self.engine.receive(frame, ingress)
            return
        frame.switches += 1
        routes = self._routes
        choices = routes.direct.get(frame.dst) or routes.by_site[self._context.site_of[frame.dst]]
        out = choices[0] if len(choices) == 1 else self._choose(frame, choices, ingress)
        ingresses = self.ports[ingress].ingresses
        charged = ingresses[frame.traffic_class] if ingresses else None
        if self._to_higher and ingress in self._to_higher and out in self._to_higher:
            self._change_lane(frame)
        if self.egresses[out].admit(frame, charged):
            self.ports[out].kick()
        else:
            self._context.counters.congestion_drops += frame.count
            self._context.debug("queue full", port=out, size=frame.size)

    def _starves(self, traffic_class: int) -> bool:
        """At any port, since flow control makes flows that share an ingress with a starved one wait too."""
        fabric = self._context.fabric
        numbers = [traffic_class + lane * len(fabric.classes) for lane in range(fabric.lanes)]
        return any(egress.starves(number) for egress in self.egresses for number in numbers)

    def _change_lane(self, frame: Frame) -> None:
        """So in any one lane a path's addresses rise and then fall, and pauses cannot come full circle."""
        fabric = self._context.fabric
        if 0 < frame.traffic_class <= len(fabric.classes) * (fabric.lanes - 1):
            frame.traffic_class += len(fabric.classes)

    def _choose(self, frame: Frame, choices: tuple[int, ...], ingress: int) -> int:
        if frame.entropy > 0:
            flow = (frame.src, frame.dst, frame.entropy, choices)
            return self._port_of_flow[flow] if flow in self._port_of_flow else self._hash(flow)
        if frame.entropy:
            return choices[(ingress + ~frame.entropy) % len(choices)]
        # Each class takes its own turns: otherwise data and acknowledgements that alternate would
        # each keep to half of the ports.
        key = (frame.traffic_class, choices)
        turn = self._turns[key] = self._turns.get(key, self._address) + 1
        return choices[turn % len(choices)]

    def _hash(self, flow: tuple[int, int, int, tuple[int, ...]]) -> int:
        choices = flow[-1]
        place = stable_hash(self._hash_seed, *flow[:3]) % len(choices)
        self._spreads.setdefault(choices, [0] * len(choices))[place] += 1
        if len(self._port_of_flow) == _FLOWS_REMEMBERED:
            self._port_of_flow.clear()
        self._port_of_flow[flow] = choices[place]
        return choices[place]

    def obey(self, command: Command) -> None:
        if isinstance(command, Notice):
            assert command.routes
            self._context.learn(command)
            self._routes = command.routes
            if command.generation is not None:
                self.engine.start_afresh()
            self.engine.reroute(command.routes)
        elif isinstance(command, Miscompute):
            self.engine.glitches.arm(command.fault)
        else:
            assert isinstance(command, LinkCommand), command
            route_command(self.ports, command)

    def summary(self) -> DeviceSummary:
        context = self._context
        digests = [port.digest for port in self.ports]
        held = {"queued bytes": sum(sum(each.queued_bytes) for each in self.egresses), **self.engine.held()}
        spreads = [
            EcmpSpread(tuple(self.ports[port].channel for port in ports), flows[:])
            for ports, flows in self._spreads.items()
        ]
        reading = Reading([egress.read() for egress in self.egresses], spreads=spreads)
        return DeviceSummary(context.name, context.counters, digests, held=held, reading=reading)
