"""The NIC carries its xPU's messages reliably. What they mean is the xPU's business."""

from __future__ import annotations

from functools import partial

from fabriclab.core.device import Context, Runtime
from fabriclab.core.management import Command, DeviceSummary
from fabriclab.core.settings import FabricPlan, NicPlan
from fabriclab.link.port import Port, route_command
from fabriclab.nodes.hostlink import Delivered, Inbound, LinkToXpu, Outbound, ToNic, Unreachable
from fabriclab.nodes.nic.reductions import Reductions
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.lane import Lane


class Nic:
    def __init__(self, runtime: Runtime, plan: NicPlan, fabric: FabricPlan) -> None:
        self._context = context = Context(runtime, plan, fabric)
        self._first_engine = len(fabric.site_of)
        self._host = LinkToXpu(context, plan.host, runtime.connect(plan.host_channel, self._from_xpu))
        lanes: list[Lane] = []
        self._endpoint = Endpoint(
            context, lanes, plan.routes, self._on_message, self._on_unreachable, self._host.occupy
        )
        self._ports = [Port(context, i, port, self._endpoint.receive) for i, port in enumerate(plan.ports)]
        for port in self._ports:
            lanes.append(Lane(port.kick))
            port.scheduler = lanes[-1]
        self._reductions = Reductions(self._endpoint, self._host, fabric.transport.mtu)

    def _from_xpu(self, item: ToNic) -> None:
        if not isinstance(item, Outbound):
            self._reductions.from_xpu(item)
            return
        confirm = partial(self._host.send, Delivered(item.receipt)) if item.receipt else None
        if item.peer != self._context.address:
            self._endpoint.send(
                item.peer, item.descriptor, item.payload, express=item.express, on_delivered=confirm
            )
            return
        # A message to oneself turns round here, as in RDMA, so it takes time like any other.
        self._host.occupy(len(item.payload))
        self._host.send(Inbound(item.peer, item.descriptor, [item.payload]))
        if confirm:
            confirm()

    def _on_message(self, peer: int, descriptor: bytes, parts: list[memoryview]) -> None:
        if peer < self._first_engine:
            self._host.send(Inbound(peer, descriptor, parts))
        else:
            self._reductions.from_engine(descriptor, parts[0])

    def _on_unreachable(self, peer: int) -> None:
        self._reductions.forget(peer)
        self._host.send(Unreachable(peer))

    def obey(self, command: Command) -> None:
        route_command(self._ports, command)

    def finish(self) -> DeviceSummary:
        context = self._context
        return DeviceSummary(context.name, context.counters, [port.digest for port in self._ports])
