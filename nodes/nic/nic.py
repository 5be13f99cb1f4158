"""The NIC carries its xPU's messages reliably. What they mean is the xPU's business."""

from __future__ import annotations

from functools import partial

from fabriclab.link.lossless_port import make_port
from fabriclab.link.port import route_command
from fabriclab.model import offload
from fabriclab.model.device import Context, Runtime
from fabriclab.model.frames import joined
from fabriclab.model.management import Command, DeviceSummary, LinkCommand, Notice, SetLinkUp
from fabriclab.model.readings import Reading
from fabriclab.model.settings import FabricPlan, NicPlan
from fabriclab.nodes.hostlink import (
    Commands,
    Delivered,
    FromEngine,
    Inbound,
    LinkToXpu,
    Outbound,
    OutboundToMany,
    StartReduction,
    ToEngine,
    ToNic,
    Unreachable,
)
from fabriclab.nodes.nic.multicast import NicMulticast
from fabriclab.nodes.nic.reductions import NicReductions
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.scheduler import PortScheduler


class Nic:
    def __init__(self, runtime: Runtime, plan: NicPlan, fabric: FabricPlan) -> None:
        self._context = context = Context(runtime, plan, fabric)
        self.counters = context.counters
        self._host = LinkToXpu(context, plan.host, runtime.connect(plan.host_channel, self._from_xpu))
        lanes: list[PortScheduler] = []
        self._lanes = lanes
        self._endpoint = Endpoint(
            context,
            lanes,
            [port.settings.rate for port in plan.ports],
            plan.routes,
            self._on_message,
            self._on_unreachable,
            self._host.land,
        )
        self.ports = [
            make_port(context, i, port, self._endpoint.receive) for i, port in enumerate(plan.ports)
        ]
        for port in self.ports:
            lanes.append(PortScheduler(fabric.classes, port.kick))
            port.feed_from(lanes[-1])
        self._dead_nodes: set[int] = set()
        # Links change even while a NIC is paused, but it reacts only when it runs.
        self._link_change = context.timer(self._check_ports)
        self._start_generation()

    def _start_generation(self) -> None:
        self._endpoint.drop_engine_connections()
        self._reductions = NicReductions(self._endpoint, self._host, self._context.fabric.transport.mtu)
        self._multicast = NicMulticast(self._context, self._endpoint, self._host)

    def _from_xpu(self, item: ToNic) -> None:
        if isinstance(item, ToEngine | StartReduction | OutboundToMany):
            if item.generation != self._context.generation:
                return
            item = item.message if isinstance(item, ToEngine) else item
        if isinstance(item, Outbound | Commands) and item.peer == self._context.address:
            self._turn_round(item)
        elif isinstance(item, Outbound):
            confirm = partial(self._host.send, Delivered(item.receipt)) if item.receipt else None
            self._endpoint.send(
                item.peer,
                item.descriptor,
                item.payload,
                express=item.express,
                ack_at_once=bool(confirm) or item.peer < self._context.fabric.xpus,
                on_delivered=confirm,
                burst=item.burst,
            )
        elif isinstance(item, Commands):
            self._endpoint.send_packed(item.peer, item.commands)
        elif isinstance(item, OutboundToMany):
            self._multicast.from_xpu(item)
        else:
            self._reductions.from_xpu(item)

    def _turn_round(self, item: Outbound | Commands) -> None:
        """A message to oneself comes this far, as in RDMA, so it takes time like any other."""
        if isinstance(item, Commands):
            self._host.occupy(len(item.commands))
            self._host.send_commands(item)
            return
        self._host.occupy(len(item.payload))
        self._host.send(Inbound(item.peer, item.descriptor, [item.payload]))
        if item.receipt:
            self._host.send(Delivered(item.receipt))

    def _on_message(self, peer: int, descriptor: bytes, parts: list[memoryview]) -> None:
        if peer >= self._context.fabric.xpus:
            self._from_engine(peer, offload.decode(descriptor), joined(parts))
        elif descriptor:
            self._host.send(Inbound(peer, descriptor, parts))
        else:
            self._host.send_commands(Commands(peer, joined(parts)))

    def _from_engine(self, engine: int, message: offload.Message, payload: memoryview) -> None:
        if isinstance(message, offload.Credit):
            self._reductions.from_engine(message, payload)
        elif isinstance(message, offload.Copy):
            self._multicast.on_copy(message, payload)
        elif isinstance(message, offload.Spent):
            self._multicast.on_spent(engine)
        else:
            assert isinstance(message, offload.Fetch | offload.Fetched), message
            self._host.send(FromEngine(self._context.generation, engine, message, payload))

    def _on_unreachable(self, peer: int) -> None:
        # A silent engine is the manager's business.
        if peer < self._context.fabric.xpus:
            self._host.send(Unreachable(peer))

    def obey(self, command: Command) -> None:
        if isinstance(command, Notice):
            self._learn(command)
            return
        assert isinstance(command, LinkCommand), command
        route_command(self.ports, command)
        if isinstance(command, SetLinkUp) and len(self.ports) > 1:
            self._link_change.set(self._context.queue.now)

    def _check_ports(self) -> None:
        for port, lanes in zip(self.ports, self._lanes, strict=True):
            for lane in lanes.by_class.values():
                lane.is_lit = port.is_lit
        self._endpoint.reroute()

    def _learn(self, notice: Notice) -> None:
        self._context.learn(notice)
        if notice.generation is not None:
            self._start_generation()
        self._endpoint.reroute(notice.routes)
        for node in notice.dead_nodes:
            if node not in self._dead_nodes and node != self._context.address:
                self._dead_nodes.add(node)
                self._endpoint.abandon(node)

    @property
    def is_busy(self) -> bool:
        return self._endpoint.frames_held() > 0

    def summary(self) -> DeviceSummary:
        context = self._context
        digests = [port.digest for port in self.ports]
        frames = self._endpoint.frames_held() + self._multicast.frames_held()
        held = {"frames": frames, "reductions": len(self._reductions.active)}
        classes, senders = self._endpoint.read()
        reading = Reading([port.read() for port in self.ports], classes=classes, senders=senders)
        return DeviceSummary(context.name, context.counters, digests, held=held, reading=reading)
