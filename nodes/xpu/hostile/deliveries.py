"""Holds back what a NIC hands to its xPU, each item for a time of its own."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import AccessError
from fabriclab.core.payload import joined
from fabriclab.nodes.hostlink import Commands, Copied, Delivered, FromEngine, FromNic, Inbound, Unreachable
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.descriptors import Descriptor, Envelope, Put, Reply, Request
from fabriclab.nodes.services.rma.loadstore import CommandKind, single_commands
from fabriclab.nodes.services.services import Services
from fabriclab.nodes.xpu.hostile.delays import Delays, Lane

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode

_LANES_OF_COMMANDS = {
    CommandKind.STORE: Lane.POSTED,
    CommandKind.LOAD: Lane.REQUEST,
    CommandKind.FENCE: Lane.REQUEST,
    CommandKind.ANSWER: Lane.REPLY,
    CommandKind.REFUSAL: Lane.REPLY,
}


class Deliveries:
    def __init__(self, services: Services, delays: Delays, step_rank: Callable[[], None]) -> None:
        self._services = services
        self._delays = delays
        self._step_rank = step_rank
        self._clock = services.context.queue
        self._timer = services.context.timer(self._release_due)
        self._serials = itertools.count()
        # A heap of the time of release, a serial number that breaks ties, and the delivery.
        self._held: list[tuple[int, int, Callable[[], None]]] = []
        # Only what has reached its last xPU is held, so a relay stays as fast as it was.
        if failover := services.networks.failover:
            failover.on_inbound = self._on_inbound
            failover.on_commands = self._on_commands

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def from_nic(self, network: Attachment, item: FromNic) -> None:
        """Takes the place of `Services.from_nic`."""
        services = self._services
        has_failover = services.networks.failover is not None
        hand_over = partial(services.from_nic, network, item)
        match item:
            case Inbound() if not has_failover:
                self._on_inbound(item)
            case Commands() if not has_failover:
                self._on_commands(item)
            case Copied() if item.generation == network.generation:
                self._on_inbound(item.burst, copied_by=network)
            case FromEngine():
                self._hold(Lane.REQUEST, item.engine, hand_over)
            case Delivered():
                self._hold(Lane.REPLY, services.context.address, hand_over)
            case Unreachable():
                self.release_all()
                hand_over()
            case _:
                # The parts of a switch reduction must keep their order. Its rank can still wake late.
                hand_over()

    def release_all(self) -> None:
        """Comes before any bad news, so that no call fails for want of something that had arrived."""
        self._timer.clear()
        while self._held:
            _, _, deliver = heapq.heappop(self._held)
            deliver()

    def _on_inbound(self, item: Inbound, copied_by: Attachment | None = None) -> None:
        envelope = _decode(item.descriptor)
        lane = _lane_of(envelope.descriptor)
        for piece in self._pieces_of(item, envelope):
            self._hold(lane, item.peer, partial(self._services.transfers.on_inbound, piece, copied_by))

    def _pieces_of(self, item: Inbound, envelope: Envelope) -> Iterator[Inbound]:
        """Cuts a put's burst into its first element, two halves, and its last element.

        Programs mostly watch one end of a put to tell whether the rest has come. The cuts are not random,
        since the watchdog would take the ever new pieces of a put that is repeated for progress.
        """
        element = self._element_bytes(envelope)
        size = sum(map(len, item.parts))
        if not element or size < 2 * element:
            yield item
            return
        burst = joined(item.parts)
        first = -envelope.offset % element
        count = (size - first) // element
        inner = [first + element * elements for elements in (1, count // 2, count - 1)]
        for start, end in itertools.pairwise(sorted({0, *inner, size})):
            moved = replace(envelope, offset=envelope.offset + start)
            yield replace(item, descriptor=_encode(moved), parts=[burst[start:end]])

    def _element_bytes(self, envelope: Envelope) -> int:
        """0 for anything but a put that lands piece by piece."""
        put = envelope.descriptor
        if not isinstance(put, Put) or put.fp8 or put.posted:
            return 0
        try:
            return self._services.memory.span(put.window, 0, 0, write=False).itemsize
        except AccessError:
            return 0

    def _on_commands(self, item: Commands) -> None:
        for kind, command in single_commands(item):
            deliver = partial(self._services.loadstore.on_commands, command)
            self._hold(_LANES_OF_COMMANDS[kind], item.peer, deliver)

    def _hold(self, lane: Lane, peer: int, deliver: Callable[[], None]) -> None:
        delay = self._delays.draw(lane, peer)
        if not delay:
            deliver()
            return
        heapq.heappush(self._held, (self._clock.now + delay, next(self._serials), deliver))
        self._timer.set(self._next_due)

    @property
    def _next_due(self) -> int:
        due, _, _ = self._held[0]
        return due

    def _release_due(self) -> None:
        while self._held and self._next_due <= self._clock.now:
            _, _, deliver = heapq.heappop(self._held)
            deliver()
        if self._held:
            self._timer.set(self._next_due)
        self._step_rank()


def _lane_of(descriptor: Descriptor) -> Lane:
    match descriptor:
        case Put():
            return Lane.POSTED if descriptor.posted else Lane.PUT
        case Request():
            return Lane.REQUEST
        case Reply():
            return Lane.REPLY
        case _:
            return Lane.MESSAGE
