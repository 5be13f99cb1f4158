"""A store-and-forward, output-queued switch."""

from __future__ import annotations

from fabriclab.core.device import Context, Runtime
from fabriclab.core.frames import Frame
from fabriclab.core.management import Command, DeviceSummary, LinkCommand, Miscompute, Notice
from fabriclab.core.settings import FabricPlan, SwitchPlan
from fabriclab.core.streams import stable_hash
from fabriclab.link.port import Port, route_command
from fabriclab.switchd.egress import Egress
from fabriclab.switchd.engine.engine import Engine
from fabriclab.transport.lane import Lane


class Switch:
    def __init__(self, runtime: Runtime, plan: SwitchPlan, fabric: FabricPlan) -> None:
        self._context = context = Context(runtime, plan, fabric)
        self.counters = context.counters
        self._address = plan.address
        self._routes = plan.routes
        self._ports = [Port(context, index, port, self._receive) for index, port in enumerate(plan.ports)]
        self.held_by_ingress = [0] * len(self._ports)
        lanes = [Lane(port.kick) for port in self._ports]
        self._egresses = [Egress(plan.settings.buffer, self.held_by_ingress, lane) for lane in lanes]
        for port, egress in zip(self._ports, self._egresses, strict=True):
            port.scheduler = egress
        self.engine = Engine(context, lanes, plan.routes, plan.settings.reduce_slots)
        self._turns: dict[tuple[int, tuple[int, ...]], int] = {}

    def _receive(self, frame: Frame, ingress: int) -> None:
        if frame.dst == self._address:
            self.engine.endpoint.receive(frame, ingress)
            return
        routes = self._routes
        choices = routes.direct.get(frame.dst) or routes.by_site[self._context.site_of[frame.dst]]
        out = choices[0] if len(choices) == 1 else self._choose(frame, choices)
        if self._egresses[out].admit(frame, ingress):
            self._ports[out].kick()
        else:
            self._context.counters.congestion_drops += frame.count
            self._context.debug("queue full", port=out, size=frame.size)

    def _choose(self, frame: Frame, choices: tuple[int, ...]) -> int:
        if frame.entropy:
            return choices[stable_hash(self._address, frame.entropy) % len(choices)]
        # Each class takes its own turns: otherwise data and acknowledgements that alternate would
        # each keep to half of the ports.
        key = (frame.traffic_class, choices)
        turn = self._turns[key] = self._turns.get(key, self._address) + 1
        return choices[turn % len(choices)]

    def obey(self, command: Command) -> None:
        if isinstance(command, Notice):
            assert command.routes
            self._context.learn(command)
            self._routes = command.routes
            if command.generation is not None:
                self.engine.start_afresh()
            self.engine.endpoint.reroute(command.routes)
        elif isinstance(command, Miscompute):
            self.engine.glitches.arm(command.fault)
        else:
            assert isinstance(command, LinkCommand), command
            route_command(self._ports, command)

    def summary(self) -> DeviceSummary:
        context, digests = self._context, [port.digest for port in self._ports]
        held = {"queued bytes": sum(self.held_by_ingress), **self.engine.held()}
        return DeviceSummary(context.name, context.counters, digests, held=held)
