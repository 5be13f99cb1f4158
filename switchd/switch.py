"""A store-and-forward, output-queued switch."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from fabriclab.core.rng import stream
from fabriclab.link.buffer_pool import BufferPool
from fabriclab.link.lossless_port import make_port
from fabriclab.link.port import route_command
from fabriclab.link.telemetry_sink import TelemetrySink
from fabriclab.model.device import NetworkContext, Runtime
from fabriclab.model.frames import Frame
from fabriclab.model.management import (
    Command,
    DeviceSummary,
    EndHold,
    HoldConnections,
    LinkCommand,
    Miscompute,
    Notice,
    SetSwitch,
)
from fabriclab.model.readings import Reading
from fabriclab.model.settings import FabricPlan, SwitchPlan
from fabriclab.switchd.egress import Egress
from fabriclab.switchd.engine.engine import Engine
from fabriclab.switchd.load_balancing import balancer_for
from fabriclab.switchd.shared_egress import SharedEgress
from fabriclab.switchd.virtual_lanes import VirtualLanes, in_every_lane
from fabriclab.transport.endpoint import Endpoint


class Switch:
    def __init__(self, runtime: Runtime, plan: SwitchPlan, fabric: FabricPlan) -> None:
        context = NetworkContext(runtime, plan, fabric)
        self.counters = context.counters
        self._context = context
        self.address = plan.address
        self._routes = plan.routes
        settings = plan.settings
        pool = BufferPool(settings.shared_buffer, settings.alpha) if settings.shared_buffer else None
        self._plan = plan
        self._pool = pool
        # A threshold that the topology gives for PFC stays as it is.
        pfc_pool = None if settings.pause_above else pool
        make_egress = partial(SharedEgress, pool=pool) if pool else Egress
        self.ports = [
            make_port(context, index, port, self._receive, pfc_pool) for index, port in enumerate(plan.ports)
        ]
        self.egresses: list[Egress] = []
        draw = stream(fabric.seed, "switch", plan.name).random
        for port, port_plan in zip(self.ports, plan.ports, strict=True):
            egress = make_egress(context, settings, port, ecn=port_plan.ecn, draw=draw)
            port.feed_from(egress)
            self.egresses.append(egress)
        self.engine = Engine(context, plan, list(self.egresses))
        self._sink = TelemetrySink(context)
        self._balancer = balancer_for(context, plan, self.egresses)
        self._lanes = VirtualLanes(plan, context) if context.network.lanes > 1 else None

    def _receive(self, frame: Frame, in_port: int) -> None:
        if frame.checked_class and self._starves(frame.checked_class):
            frame.marked = True
        destination = frame.dst
        if destination == self.address:
            if frame.trail:
                self._sink.take(frame, self.ports[in_port])
            self.engine.receive(frame, in_port)
            return
        frame.switches += 1
        # This is `Routes.ports_towards`, spelt out to save a call on every frame.
        routes = self._routes
        group = routes.direct.get(destination) or routes.by_site[self._context.site_of[destination]]
        out_port = group[0] if len(group) == 1 else self._balancer.choose(frame, group, in_port)
        # The frame is charged to the lane in which it came, since that is the one its sender can stop.
        flow_controls = self.ports[in_port].rx_flow_controls
        ingress = flow_controls[frame.traffic_class] if flow_controls else None
        if self._lanes:
            self._lanes.change_at_valley(frame, in_port, out_port)
        if frame.trail:
            self.egresses[out_port].stamp_arrival(frame, self.ports[in_port])
        if self.egresses[out_port].admit(frame, ingress):
            self.ports[out_port].kick()
        else:
            self.counters.congestion_drops += frame.count
            self._context.debug("queue full", port=out_port, size=frame.size)

    def _starves(self, traffic_class: int) -> bool:
        """Whether a higher priority keeps this class from any port, for the answer to a path check.

        Every port counts, since flow control also stops the flows that share an ingress with a starved one.
        """
        numbers = in_every_lane(traffic_class, self._context)
        return any(egress.starves(number) for egress in self.egresses for number in numbers)

    def obey(self, command: Command) -> None:
        if isinstance(command, Notice):
            self._learn(command)
        elif isinstance(command, HoldConnections):
            self.engine.hold(command.except_to)
        elif isinstance(command, EndHold):
            self.engine.release()
        elif isinstance(command, SetSwitch):
            self._reconfigure(command)
        elif isinstance(command, Miscompute):
            self.engine.miscompute.arm(command.fault)
        else:
            assert isinstance(command, LinkCommand), command
            route_command(self.ports, command)

    def _reconfigure(self, command: SetSwitch) -> None:
        settings = command.settings
        if self._pool:
            self._pool.resize(settings.shared_buffer, settings.alpha)
        for port, egress, planned in zip(self.ports, self.egresses, self._plan.ports, strict=True):
            port.near_latency = settings.latency
            port.set_pause_threshold(command.pause_above, is_fixed=bool(settings.pause_above))
            egress.reconfigure(settings, planned.ecn if settings.ecn is None else settings.ecn)
        self.engine.reconfigure(replace(self._plan, settings=settings))
        self._context.info("switch changed")

    def _learn(self, notice: Notice) -> None:
        assert notice.routes
        self._context.learn(notice)
        self._routes = notice.routes
        self._balancer.reroute(notice.routes)
        if notice.generation is not None:
            self.engine.start_afresh()
        for endpoint in self.endpoints:
            endpoint.disconnect(notice.fresh_engines.__contains__)
        self.engine.reroute(notice.routes)
        if notice.is_planned:
            self.engine.release()

    @property
    def endpoints(self) -> list[Endpoint]:
        return self.engine.endpoints

    def summary(self) -> DeviceSummary:
        queued_bytes = sum(sum(egress.queued_bytes) for egress in self.egresses)
        return DeviceSummary(
            name=self._context.name,
            counters=self.counters,
            digests=[port.digest for port in self.ports],
            held={"queued bytes": queued_bytes, **self.engine.held()},
            reading=Reading(
                [egress.read() for egress in self.egresses],
                paths=self._sink.read(),
                spreads=self._balancer.spreads(),
                starvations=[each for egress in self.egresses for each in egress.starvations()],
            ),
        )
