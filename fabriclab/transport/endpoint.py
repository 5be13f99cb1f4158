"""One end of the transport. A NIC has one, and so has a switch's reduction engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import assert_never

from msgspec.structs import replace

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import NO_BYTES, Frame, checksum
from fabriclab.model.readings import ClassReading
from fabriclab.model.settings import Routes, TransportSettings
from fabriclab.transport import header
from fabriclab.transport.congestion.rccc import CreditGranter
from fabriclab.transport.connection import Connection
from fabriclab.transport.header import ACK_FRAME, ACK_MESSAGE, HEADER, PATH_CHECK, FrameKind
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.receiver import Receiver
from fabriclab.transport.scheduler import PortScheduler, TxQueue
from fabriclab.transport.segments import Callbacks
from fabriclab.transport.sender import Sender

# A NIC counts among an endpoint's senders if it has sent more than this share of what the busiest has.
_NOTABLE_SHARE = 1 / 8


class Endpoint:
    """Connections are made on first use.

    One between NICs lasts for the job, and stays closed once it was given up on. A restarted NIC has another
    epoch, and so takes no part. One with an engine at either end has the engines' generation as its epoch,
    and ends with that generation.
    """

    def __init__(
        self,
        context: NetworkContext,
        *,
        schedulers: list[PortScheduler],
        port_rates: list[int],
        routes: Routes,
        on_message: Callable[[int, bytes, list[memoryview]], None],
        on_unreachable: Callable[[int], None],
        on_payload: Callable[[int], None] | None = None,
    ) -> None:
        """An engine gives no `port_rates`. `on_payload` hears the size of each new payload as it lands."""
        self._context = context
        self._schedulers = schedulers
        self._port_rates = port_rates
        self._granter = CreditGranter(context, sum(port_rates))
        self._planned_routes = routes
        self._routes = routes
        self._on_message = on_message
        self._on_unreachable = on_unreachable
        self._on_payload = on_payload
        # These three are by peer.
        self._senders: dict[int, Sender] = {}
        self._receivers: dict[int, Receiver] = {}
        self._epochs: dict[int, int] = {}
        # By class.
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
        if sender.is_closed:
            self._on_unreachable(peer)
            return
        sender.enqueue(
            descriptor,
            payload,
            express=express,
            ack_at_once=ack_at_once,
            on_delivered=on_delivered,
            burst=burst,
        )

    def send_packed(
        self, peer: int, label: bytes, data: memoryview, on_delivered: Callable[[], None] | None = None
    ) -> None:
        """Shares a frame with other such data that waits for the same peer.

        The frame's descriptor is the labels of all its parts, which may be empty.
        """
        sender = self._senders.get(peer)
        if not (sender and sender.pack(label, data, on_delivered)):
            callbacks = Callbacks([on_delivered] if on_delivered else [])
            self.send(peer, label, data, express=True, on_delivered=callbacks)

    def _connect(self, peer: int) -> Sender:
        settings = connection_settings(self._context, peer)
        with_engine = self._is_with_engine(peer)
        traffic_class = self._context.class_towards(peer)
        connection = Connection(
            peer=peer,
            epoch=self._epoch_with(peer),
            traffic_class=traffic_class,
            settings=settings,
            with_engine=with_engine,
            rate=0 if with_engine else self._planned_rate(peer, settings),
        )
        sender = Sender(
            self._context,
            connection,
            tx_queues=self._queues_towards(peer),
            reading=self._readings.setdefault(traffic_class, ClassReading(traffic_class)),
            on_give_up=self._on_unreachable,
        )
        self._senders[peer] = sender
        return sender

    def _is_with_engine(self, peer: int) -> bool:
        fabric = self._context.fabric
        return fabric.is_switch(self._context.address) or fabric.is_switch(peer)

    def _planned_rate(self, peer: int, settings: TransportSettings) -> int:
        """The rate of the ports that a connection may use in the healthy fabric."""
        ports = self._planned_routes.ports_towards(peer, self._context.fabric.site_of)
        rates = [self._port_rates[port] for port in ports] or self._port_rates
        return max(rates, default=0) if settings.keeps_to_one_port else sum(rates)

    def _queues_towards(self, peer: int) -> list[TxQueue]:
        ports = self._routes.ports_towards(peer, self._context.site_of)
        traffic_class = self._context.class_towards(peer)
        return [self._schedulers[port].by_class[traffic_class] for port in ports]

    def _epoch_with(self, peer: int) -> int:
        return self._context.generation if self._is_with_engine(peer) else self._context.incarnation

    def _is_stale(self, frame: Frame, peer: int) -> bool:
        """Every frame is asked this, so each peer's epoch is worked out once in a generation."""
        if peer not in self._epochs:
            self._epochs[peer] = self._epoch_with(peer)
        return frame.epoch != self._epochs[peer]

    def reroute(self, routes: Routes | None = None) -> None:
        """Called when the table has changed, or a port's link has gone down or come back."""
        self._routes = routes or self._routes
        for peer, sender in self._senders.items():
            if not sender.is_closed:
                sender.reroute(self._queues_towards(peer))

    def start_generation(self) -> None:
        """Closes the connections with engines. It must be called whenever the generation changes."""
        self._epochs.clear()
        for halves in (self._senders, self._receivers):
            for peer in list(filter(self._is_with_engine, halves)):
                halves.pop(peer).close()

    def abandon(self, peer: int) -> None:
        """Gives up at once on a peer that is known to be dead."""
        sender = self._senders.get(peer) or self._connect(peer)
        sender.give_up()

    def class_readings(self) -> list[ClassReading]:
        return [replace(reading) for _, reading in sorted(self._readings.items())]

    def count_notable_senders(self) -> int:
        """How many NICs have sent it a fair part of what it has received."""
        received = [
            receiver.segments_received
            for peer, receiver in self._receivers.items()
            if not self._is_with_engine(peer)
        ]
        least = _NOTABLE_SHARE * max(received, default=0)
        return len([segments for segments in received if segments > least])

    def frames_held(self) -> int:
        return sum(sender.frames_held() for sender in self._senders.values())

    def receive(self, frame: Frame, port: int) -> None:
        if checksum(frame.header, frame.payload) != frame.crc:
            self._context.counters.crc_drops += frame.count
            return
        kind: FrameKind
        kind, flags, peer, psn, stamp, message, index, segments, credit = HEADER.unpack_from(frame.header)
        if self._is_stale(frame, peer):
            self._context.counters.stale_drops += frame.count
            return
        scheduler = self._schedulers[port]
        match kind:
            case header.DATA:
                receiver = self._receivers.get(peer) or self._accept(peer, frame.epoch, scheduler)
                if credit:
                    self._granter.ask(receiver.account, credit)
                if frame.trimmed:
                    receiver.on_trimmed(frame, psn, stamp, scheduler)
                    return
                if not receiver.accepts(frame, psn, stamp, scheduler):
                    return
                if self._on_payload:
                    self._on_payload(len(frame.payload))
                descriptor = frame.header[HEADER.size :] if index == 0 else b""
                whole = receiver.reassembly.add(message, index, segments, descriptor, frame.payload)
                if whole is None:
                    receiver.acknowledge_data(frame, stamp, flags & ACK_FRAME != 0)
                    return
                receiver.messages_completed += 1
                receiver.acknowledge_data(frame, stamp, flags & (ACK_FRAME | ACK_MESSAGE) != 0)
                self._on_message(peer, *whole)
            case FrameKind.ACK:
                self._senders[peer].on_ack(
                    frame, flags=flags, first_missing=psn, echo=stamp, answered=message, granted=credit
                )
            case FrameKind.PROBE:
                receiver = self._receivers.get(peer) or self._accept(peer, frame.epoch, scheduler)
                if credit:
                    self._granter.ask(receiver.account, credit)
                if flags & PATH_CHECK:
                    receiver.on_path_check(frame, scheduler)
                else:
                    receiver.on_probe(frame, stamp, scheduler)
            case FrameKind.TRIMMED:
                self._senders[peer].on_trimmed(psn, stamp)
            case _:
                assert_never(kind)

    def _accept(self, peer: int, epoch: int, scheduler: PortScheduler) -> Receiver:
        self._receivers[peer] = Receiver(self._context, peer, epoch, scheduler)
        return self._receivers[peer]
