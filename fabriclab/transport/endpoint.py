"""One end of the transport. A NIC has one, and so has a switch's reduction engine."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.device import Context
from fabriclab.core.frames import NO_BYTES, Frame, checksum
from fabriclab.core.management import GaveUp
from fabriclab.core.settings import Routes
from fabriclab.transport.header import ACK, ACK_FRAME, ACK_MESSAGE, HEADER, PROBE
from fabriclab.transport.lane import Lane
from fabriclab.transport.receiver import Receiver
from fabriclab.transport.sender import Sender


class Endpoint:
    """Connections are made on first use. One that was given up on stays closed."""

    def __init__(
        self,
        context: Context,
        lanes: list[Lane],
        routes: Routes,
        on_message: Callable[[int, bytes, list[memoryview]], None],
        on_unreachable: Callable[[int], None],
        on_payload: Callable[[int], None] | None = None,
    ) -> None:
        """`on_payload` hears the size of each new frame's payload as it lands."""
        self._context = context
        self._epoch = context.fabric.transport.epoch
        self._lanes = lanes
        self._routes = routes
        self._on_message = on_message
        self._on_unreachable = on_unreachable
        self._on_payload = on_payload
        self._senders: dict[int, Sender] = {}
        self._receivers: dict[int, Receiver] = {}

    def send(
        self,
        peer: int,
        descriptor: bytes,
        payload: memoryview = NO_BYTES,
        *,
        express: bool = False,
        ack_at_once: bool = True,
        on_delivered: Callable[[], None] | None = None,
    ) -> None:
        """An `express` message goes ahead of the others that wait for the same peer."""
        sender = self._senders.get(peer) or self._connect(peer)
        if sender.dead:
            self._on_unreachable(peer)
        else:
            sender.enqueue(descriptor, payload, express, ack_at_once, on_delivered)

    def send_packed(self, peer: int, data: memoryview) -> None:
        """Shares a frame with other such data that waits for the same peer. It arrives with no descriptor."""
        sender = self._senders.get(peer)
        if not (sender and sender.pack(data)):
            self.send(peer, b"", data, express=True)

    def _connect(self, peer: int) -> Sender:
        ports = self._routes.direct.get(peer) or self._routes.by_site[self._context.fabric.site_of[peer]]
        self._senders[peer] = Sender(
            self._context, peer, [self._lanes[port] for port in ports], self._give_up
        )
        return self._senders[peer]

    def receive(self, frame: Frame, port: int) -> None:
        if checksum(frame.header, frame.payload) != frame.crc:
            self._context.counters.crc_drops += frame.count
            return
        if frame.epoch != self._epoch:
            return
        kind, flags, peer, psn, stamp, message, index, frames = HEADER.unpack_from(frame.header)
        if kind == ACK:
            self._senders[peer].on_ack(psn, int.from_bytes(frame.payload), stamp)
            return
        receiver = self._receivers.get(peer)
        if receiver is None:
            receiver = self._receivers[peer] = Receiver(self._context, peer, self._lanes[port])
        receiver.heard(stamp, self._lanes[port])
        if kind == PROBE:
            receiver.acknowledge(frame.entropy)
            return
        if not receiver.is_new(psn):
            self._context.counters.duplicate_drops += frame.count
            receiver.acknowledge(frame.entropy)
            return
        if self._on_payload:
            self._on_payload(len(frame.payload))
        whole = receiver.reassembly.add(message, index, frames, frame.header[HEADER.size :], frame.payload)
        if flags & ACK_FRAME or (whole and flags & ACK_MESSAGE):
            receiver.acknowledge(frame.entropy)
        else:
            receiver.acknowledge_soon()
        if whole:
            self._on_message(peer, *whole)

    def _give_up(self, peer: int) -> None:
        self._context.info("gave up on a silent peer", peer=peer)
        self._context.runtime.report(GaveUp(self._context.address, peer))
        self._on_unreachable(peer)
