"""The NIC carries its xPU's messages reliably. What they mean is the xPU's business."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import assert_never

from fabriclab.core.payload import Payload, joined
from fabriclab.link.lossless_port import make_port
from fabriclab.link.port import route_command
from fabriclab.link.telemetry_sink import TelemetrySink
from fabriclab.model import offload
from fabriclab.model.device import NetworkContext, Runtime
from fabriclab.model.frames import Frame
from fabriclab.model.management import (
    Command,
    DeviceSummary,
    EndHold,
    HoldConnections,
    LinkCommand,
    Notice,
    SetHostLink,
    SetLinkUp,
)
from fabriclab.model.readings import Reading
from fabriclab.model.settings import FabricPlan, NicPlan
from fabriclab.nodes.hostlink import (
    COMMAND_MARK,
    CancelReduction,
    Commands,
    Delivered,
    FromEngine,
    Inbound,
    OfOneGeneration,
    Operand,
    Outbound,
    OutboundToMany,
    StartReduction,
    ToEngine,
    ToNic,
    Unreachable,
)
from fabriclab.nodes.hostlink_ends import LinkToXpu
from fabriclab.nodes.nic.multicast import NicMulticast
from fabriclab.nodes.nic.reductions import NicReductions
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.scheduler import PortScheduler


class Nic:
    def __init__(self, runtime: Runtime, plan: NicPlan, fabric: FabricPlan) -> None:
        context = NetworkContext(runtime, plan, fabric)
        self.counters = context.counters
        self.address = plan.address
        self._context = context
        self._xpu = fabric.xpu_of(plan.address)
        self._nics = fabric.nics_in(context.network.id)
        host_link = plan.host_link
        self._to_xpu = LinkToXpu(context, host_link, runtime.connect(host_link.channel, self._from_xpu))
        # The ports need the endpoint, so its list of their schedulers is filled afterwards.
        self._schedulers: list[PortScheduler] = []
        self._endpoint = Endpoint(
            context,
            schedulers=self._schedulers,
            port_rates=[port.settings.rate for port in plan.ports],
            routes=plan.routes,
            on_message=self._on_message,
            on_unreachable=self._on_unreachable,
            on_payload=self._to_xpu.land,
        )
        self._sink = TelemetrySink(context)
        receive = self._receive_watched if fabric.watched else self._endpoint.receive
        self.ports = [make_port(context, index, port, receive) for index, port in enumerate(plan.ports)]
        for port in self.ports:
            scheduler = PortScheduler(fabric.classes, port.kick)
            port.feed_from(scheduler)
            self._schedulers.append(scheduler)
        self._dead_nics: set[int] = set()
        # Links change even while a NIC is paused, but the NIC reacts only when it runs.
        self._link_change_timer = context.timer(self._on_link_change)
        self._start_generation()

    def _start_generation(self) -> None:
        self._endpoint.start_generation()
        self._reductions = NicReductions(self._endpoint, self._to_xpu, self._context.network.transport.mtu)
        self._multicast = NicMulticast(self._context, self._endpoint, self._to_xpu)

    def _receive_watched(self, frame: Frame, port: int) -> None:
        self._sink.take(frame, self.ports[port])
        self._endpoint.receive(frame, port)

    def _from_xpu(self, item: ToNic) -> None:
        if isinstance(item, OfOneGeneration) and item.generation != self._context.generation:
            return
        if isinstance(item, Outbound):
            self._send(item)
        elif isinstance(item, ToEngine):
            self._send(item.message)
        elif isinstance(item, Commands):
            self._send_commands(item)
        elif isinstance(item, OutboundToMany):
            self._multicast.from_xpu(item)
        elif isinstance(item, StartReduction | Operand | CancelReduction):
            self._reductions.from_xpu(item)
        else:
            assert_never(item)

    def _send(self, item: Outbound) -> None:
        if item.peer == self._xpu:
            self._loop_back(item)
            return
        on_delivered = self._confirmation(item.receipt)
        is_for_an_xpu = self._context.fabric.is_nic(item.peer)
        self._endpoint.send(
            self._nics[item.peer] if is_for_an_xpu else item.peer,
            item.descriptor,
            item.payload,
            express=item.express,
            ack_at_once=on_delivered is not None or is_for_an_xpu,
            on_delivered=on_delivered,
            burst=item.burst,
            flow=item.flow,
            ends_flow=item.ends_flow,
            relayed=item.relayed,
        )

    def _confirmation(self, receipt: int) -> Callable[[], None] | None:
        return partial(self._to_xpu.send, Delivered(receipt)) if receipt else None

    def _loop_back(self, item: Outbound) -> None:
        """A message to oneself comes as far as the NIC, as in RDMA, so it takes time like any other."""
        self._to_xpu.occupy(len(item.payload))
        self._to_xpu.send(Inbound(item.peer, item.descriptor, [item.payload]))
        if item.receipt:
            self._to_xpu.send(Delivered(item.receipt))

    def _send_commands(self, item: Commands) -> None:
        if item.peer == self._xpu:
            self._to_xpu.occupy(len(item.commands))
            self._to_xpu.send_commands(item)
            if item.receipt:
                self._to_xpu.send(Delivered(item.receipt))
        else:
            on_delivered = self._confirmation(item.receipt)
            self._endpoint.send_packed(self._nics[item.peer], item.labels, item.commands, on_delivered)

    def _on_message(self, peer: int, descriptor: bytes, parts: list[Payload]) -> None:
        fabric = self._context.fabric
        if fabric.is_switch(peer):
            self._from_engine(peer, offload.decode_for_nic(descriptor), joined(parts))
        elif not descriptor or descriptor.startswith(COMMAND_MARK):
            self._to_xpu.send_commands(Commands(fabric.xpu_of(peer), joined(parts), labels=descriptor))
        else:
            self._to_xpu.send(Inbound(fabric.xpu_of(peer), descriptor, parts))

    def _from_engine(self, engine: int, message: offload.ForNic, payload: Payload) -> None:
        if isinstance(message, offload.Credit):
            self._reductions.from_engine(message, payload)
        elif isinstance(message, offload.Copy):
            self._multicast.on_copy(message, payload)
        elif isinstance(message, offload.MulticastCredit):
            self._multicast.on_credit(engine)
        elif isinstance(message, offload.Fetch | offload.Fetched):
            self._to_xpu.send(FromEngine(self._context.generation, engine, message, payload))
        else:
            assert_never(message)

    def _on_unreachable(self, peer: int) -> None:
        # The xPU need not hear of a silent engine, since the manager answers that with a new generation.
        if self._context.fabric.is_nic(peer):
            self._to_xpu.send(Unreachable(self._context.fabric.xpu_of(peer)))

    def obey(self, command: Command) -> None:
        if isinstance(command, Notice):
            self._learn(command)
            return
        if isinstance(command, HoldConnections):
            self._endpoint.hold(command.except_to)
            return
        if isinstance(command, EndHold):
            self._endpoint.release()
            return
        if isinstance(command, SetHostLink):
            self._to_xpu.change(command)
            return
        assert isinstance(command, LinkCommand), command
        route_command(self.ports, command)
        if isinstance(command, SetLinkUp) and len(self.ports) > 1:
            self._link_change_timer.set(self._context.queue.now)

    def _on_link_change(self) -> None:
        for port, scheduler in zip(self.ports, self._schedulers, strict=True):
            for tx_queue in scheduler.by_class.values():
                tx_queue.is_link_up = port.is_up
        self._endpoint.reroute()

    def _learn(self, notice: Notice) -> None:
        self._context.learn(notice)
        if notice.generation is not None:
            self._start_generation()
        if notice.fresh_engines:
            self._endpoint.disconnect(notice.fresh_engines.__contains__)
            self._multicast.forget(notice.fresh_engines)
        self._endpoint.reroute(notice.routes)
        if notice.is_planned:
            self._endpoint.release()
        for nic in notice.dead_nics:
            if nic not in self._dead_nics and nic != self._context.address:
                self._dead_nics.add(nic)
                self._endpoint.abandon(nic)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._endpoint]

    @property
    def is_busy(self) -> bool:
        return self._endpoint.frames_held() > 0

    def summary(self) -> DeviceSummary:
        frames = self._endpoint.frames_held() + self._multicast.frames_held()
        return DeviceSummary(
            name=self._context.name,
            counters=self.counters,
            digests=[port.digest for port in self.ports],
            held={"frames": frames, "reductions": len(self._reductions.active)},
            reading=Reading(
                ports=[port.read() for port in self.ports],
                host_links=[self._to_xpu.read()],
                classes=self._endpoint.class_readings(),
                senders=self._endpoint.count_notable_senders(),
                peers=self._endpoint.peer_readings(),
                paths=self._sink.read(),
            ),
        )
