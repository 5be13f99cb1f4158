"""One end of the transport. A NIC has one, and so has a switch's reduction engine."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES, Frame, checksum
from fabriclab.model.readings import ClassReading
from fabriclab.model.settings import Routes
from fabriclab.transport.congestion.rccc import CreditGranter
from fabriclab.transport.header import ACK, ACK_FRAME, ACK_MESSAGE, HEADER, PATH_CHECK, PROBE, TRIMMED
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.receiver import Receiver
from fabriclab.transport.scheduler import PortScheduler, TxQueue
from fabriclab.transport.sender import Sender


class Endpoint:
    """Connections are made on first use.

    One between NICs lasts for the job, and stays closed once it was given up on; a restarted NIC has another
    epoch, and so takes no part. One with an engine at either end has the engines' generation as its epoch,
    and ends with it.
    """

    def __init__(
        self,
        context: Context,
        lanes: list[PortScheduler],
        rates: list[int],
        routes: Routes,
        on_message: Callable[[int, bytes, list[memoryview]], None],
        on_unreachable: Callable[[int], None],
        on_payload: Callable[[int], None] | None = None,
    ) -> None:
        """`rates` are a NIC's ports'. `on_payload` hears the size of each new frame's payload as it lands."""
        self._context = context
        # Connections with peers from this address on have an engine at one end.
        self._first_engine_peer = context.fabric.xpus if context.address < context.fabric.xpus else 0
        self._lanes = lanes
        self._rates = rates
        self._grants = CreditGranter(context, sum(rates))
        self._routes = self._planned_routes = routes
        self._on_message = on_message
        self._on_unreachable = on_unreachable
        self._on_payload = on_payload
        self._senders: dict[int, Sender] = {}
        self._receivers: dict[int, Receiver] = {}
        self._readings: dict[int, ClassReading] = {}

    def send(
        self,
        peer: int,
        descriptor: bytes,
        payload: memoryview = NO_BYTES,
        *,
        express: bool = False,
        ack_at_once: bool = True,
        on_delivered: Callable[[], None] | None = None,
        burst: int = 1,
    ) -> None:
        """An `express` message goes ahead of others for the same peer. `burst` frames move as one event."""
        sender = self._senders.get(peer) or self._connect(peer)
        if sender.dead:
            self._on_unreachable(peer)
        else:
            sender.enqueue(descriptor, payload, express, ack_at_once, on_delivered, burst)

    def send_packed(self, peer: int, data: memoryview) -> None:
        """Shares a frame with other such data that waits for the same peer. It arrives with no descriptor."""
        sender = self._senders.get(peer)
        if not (sender and sender.pack(data)):
            self.send(peer, b"", data, express=True)

    def _connect(self, peer: int) -> Sender:
        lanes = self._lanes_to(peer)
        epoch = self._epoch_with(peer)
        rate = self._rate_to(peer)
        number = self._context.class_towards(peer)
        reading = self._readings.setdefault(number, ClassReading(number))
        self._senders[peer] = Sender(self._context, peer, epoch, lanes, rate, self._on_unreachable, reading)
        return self._senders[peer]

    def _rate_to(self, peer: int) -> int:
        """In the healthy fabric. 0 where an engine takes part."""
        if peer >= self._first_engine_peer:
            return 0
        routes = self._planned_routes
        fabric = self._context.fabric
        ports = routes.direct.get(peer) or routes.by_site[fabric.site_of[peer]]
        rates = [self._rates[port] for port in ports] or self._rates
        return (
            max(rates, default=0)
            if connection_settings(self._context, peer).keeps_to_one_port
            else sum(rates)
        )

    def _lanes_to(self, peer: int) -> list[TxQueue]:
        ports = self._routes.direct.get(peer) or self._routes.by_site[self._context.site_of[peer]]
        return [self._lanes[port].by_class[self._context.class_towards(peer)] for port in ports]

    def _epoch_with(self, peer: int) -> int:
        return self._context.generation if peer >= self._first_engine_peer else self._context.incarnation

    def _is_stale(self, frame: Frame, peer: int) -> bool:
        """`_epoch_with` is spelt out, which saves a call on every frame."""
        context = self._context
        return frame.epoch != (context.generation if peer >= self._first_engine_peer else context.incarnation)

    def reroute(self, routes: Routes | None = None) -> None:
        """For when the table has changed, or a port has gone dark or come back."""
        self._routes = routes or self._routes
        for peer, sender in self._senders.items():
            if not sender.dead:
                sender.reroute(self._lanes_to(peer))

    def drop_engine_connections(self) -> None:
        for halves in (self._senders, self._receivers):
            for peer in [peer for peer in halves if peer >= self._first_engine_peer]:
                halves.pop(peer).close()

    def abandon(self, peer: int) -> None:
        """For a peer that is known to be dead."""
        (self._senders.get(peer) or self._connect(peer)).close()
        self._on_unreachable(peer)

    def read(self) -> tuple[list[ClassReading], int]:
        """What it has sent by class, and how many NICs have sent it a fair part of what it got."""
        got = [each.frames for peer, each in self._receivers.items() if peer < self._first_engine_peer]
        least = max(got, default=0) / 8
        return [replace(each) for _, each in sorted(self._readings.items())], sum(n > least for n in got)

    def frames_held(self) -> int:
        return sum(sender.frames_held() for sender in self._senders.values())

    def receive(self, frame: Frame, port: int) -> None:
        if checksum(frame.header, frame.payload) != frame.crc:
            self._context.counters.crc_drops += frame.count
            return
        kind, flags, peer, psn, stamp, message, index, frames, credit = HEADER.unpack_from(frame.header)
        if self._is_stale(frame, peer):
            self._context.counters.stale_drops += frame.count
            return
        if kind == ACK:
            self._senders[peer].on_ack(frame, flags, psn, stamp, message, credit)
            return
        if kind == TRIMMED:
            self._senders[peer].on_trimmed(psn, stamp)
            return
        receiver = self._receivers.get(peer)
        if receiver is None:
            receiver = self._receivers[peer] = Receiver(self._context, peer, frame.epoch, self._lanes[port])
        if credit:
            self._grants.ask(receiver.account, credit)
        if frame.trimmed:
            # It has jumped the queues, so its stamp says nothing about the frames before it.
            receiver.heard(0, self._lanes[port], frame.entropy)
            receiver.report_trimmed(psn, stamp, self._lanes[port])
            return
        if flags & PATH_CHECK:
            receiver.answer_check(frame, self._lanes[port])
            return
        receiver.heard(stamp, self._lanes[port], frame.entropy)
        if kind == PROBE:
            receiver.acknowledge()
            return
        if receiver.in_order_only and receiver.refuses(frame, psn, stamp):
            return
        if not receiver.is_new(psn):
            self._context.counters.duplicate_drops += frame.count
            receiver.acknowledge()
            return
        if self._on_payload:
            self._on_payload(len(frame.payload))
        whole = receiver.reassembly.add(message, index, frames, frame.header[HEADER.size :], frame.payload)
        if whole:
            receiver.messages_completed += 1
        receiver.acknowledge_data(frame, stamp, bool(flags & ACK_FRAME or (whole and flags & ACK_MESSAGE)))
        if whole:
            self._on_message(peer, *whole)
