"""One end of the transport. A NIC has one, and so has a switch's reduction engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from fabriclab.core.payload import Payload
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import NO_BYTES, Frame, checksum
from fabriclab.model.load import Load
from fabriclab.model.readings import NO_XPU, ClassReading, PeerReading
from fabriclab.model.settings import PathChoice, Routes, TransportSettings
from fabriclab.transport import header
from fabriclab.transport.congestion.rccc import CreditGranter
from fabriclab.transport.connection import Connection
from fabriclab.transport.header import ACK_FRAME, ACK_MESSAGE, HEADER, PATH_CHECK, FrameKind
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.queue_pairs import QueuePairs
from fabriclab.transport.receiver import Receiver, ReceiverTotals
from fabriclab.transport.scheduler import PortScheduler, TxQueue
from fabriclab.transport.segments import Callbacks
from fabriclab.transport.sender import Sender
from fabriclab.transport.weighted_sender import WeightedSender

# A NIC counts among an endpoint's senders if it has sent more than this share of what the busiest has.
_NOTABLE_SHARE = 1 / 8
# A reading names only this many of the busiest peers, so that its size does not grow with the job's.
_PEERS_READ = 2

# A peer, and the number of a queue pair.
_ConnectionId = tuple[int, int]


class Endpoint:
    """Connections are made on first use.

    One between NICs lasts for the job, or for its flow (see `queue_pairs`). If one gives up, all to that peer
    are closed, and stay so. A restarted NIC has another epoch, and so takes no part. With an engine at either
    end there is only one, which has the engines' generation as its epoch, and ends with that generation.
    """

    def __init__(
        self,
        context: NetworkContext,
        *,
        schedulers: list[PortScheduler],
        port_rates: list[int],
        routes: Routes,
        on_message: Callable[[int, bytes, list[Payload]], None],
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
        # Queue pairs with lower numbers than this last for the job.
        self._lasting_count = context.network.transport.connections
        self._senders: dict[_ConnectionId, Sender] = {}
        self._receivers: dict[_ConnectionId, Receiver] = {}
        # A receiver cannot tell that a flow has ended, so it shrinks to its totals whenever it is idle.
        self._idle_receivers: dict[_ConnectionId, ReceiverTotals] = {}
        # The flows that are being sent: their queue pairs by peer and flow, and the flow of each sender.
        self._flows: dict[tuple[int, int], QueuePairs] = {}
        self._flow_of: dict[_ConnectionId, int] = {}
        # These six are by peer.
        self._lasting: dict[int, QueuePairs] = {}
        self._flows_started: Counter[int] = Counter()
        self._idle_segments: Counter[int] = Counter()
        self._given_up: set[int] = set()
        self._epochs: dict[int, int] = {}
        self._peer_readings: dict[int, PeerReading] = {}
        # While connections are held for a move: the peers whose connections are not.
        self._unheld: frozenset[int] | None = None
        # By class.
        self._readings: dict[int, ClassReading] = {}

    def send(
        self,
        peer: int,
        descriptor: bytes,
        payload: Payload = NO_BYTES,
        *,
        express: bool = False,
        ack_at_once: bool = True,
        on_delivered: Callable[[], None] | None = None,
        burst: int = 1,
        flow: int = 0,
        ends_flow: bool = False,
        relayed: tuple[int, ...] | None = (),
    ) -> None:
        """An `express` message goes ahead of others on its queue pair. `burst` frames move as one event.

        The messages of a `flow` other than 0 have queue pairs to themselves, until one of them `ends_flow`.
        `relayed` has the xPUs of the way of which this is one leg. With None, telemetry never watches it.
        """
        if peer in self._given_up:
            self._on_unreachable(peer)
            return
        if flow:
            queue_pairs = self._flows.get((peer, flow)) or self._start_flow(peer, flow)
            queue_pairs.has_all_messages |= ends_flow
        else:
            queue_pairs = self._lasting.get(peer) or self._open_lasting(peer)
        if express:
            sender = queue_pairs.first()
        else:
            sender, on_delivered = queue_pairs.take(len(payload), on_delivered)
        sender.enqueue(
            descriptor,
            payload,
            express=express,
            ack_at_once=ack_at_once,
            on_delivered=on_delivered,
            burst=burst,
            relayed=relayed,
        )

    def send_packed(
        self, peer: int, label: bytes, data: Payload, on_delivered: Callable[[], None] | None = None
    ) -> None:
        """Shares a frame with other such data that waits for the same peer.

        The frame's descriptor is the labels of all its parts, which may be empty.
        """
        sender = self._senders.get((peer, 0))
        if not (sender and sender.pack(label, data, on_delivered)):
            callbacks = Callbacks([on_delivered] if on_delivered else [])
            self.send(peer, label, data, express=True, on_delivered=callbacks)

    def _open_lasting(self, peer: int) -> QueuePairs:
        count = 1 if self._is_with_engine(peer) else self._lasting_count
        self._lasting[peer] = QueuePairs(range(count), partial(self._connect, peer))
        return self._lasting[peer]

    def _start_flow(self, peer: int, flow: int) -> QueuePairs:
        """The first flow to a peer takes the lasting queue pairs, which carry only short messages besides."""
        first = self._flows_started[peer] * self._lasting_count
        self._flows_started[peer] += 1
        if first:
            numbers = range(first, first + self._lasting_count)
            queue_pairs = QueuePairs(numbers, partial(self._connect_flow, peer, flow))
        else:
            queue_pairs = self._lasting.get(peer) or self._open_lasting(peer)
        self._flows[peer, flow] = queue_pairs
        return queue_pairs

    def _connect_flow(self, peer: int, flow: int, queue_pair: int) -> Sender:
        self._flow_of[peer, queue_pair] = flow
        return self._connect(peer, queue_pair)

    def _end_flow_if_finished(self, peer: int, queue_pair: int) -> None:
        flow = self._flow_of[peer, queue_pair]
        if self._flows[peer, flow].is_finished:
            for number in self._flows.pop((peer, flow)).senders:
                self._senders.pop((peer, number)).close()
                del self._flow_of[peer, number]

    def _connect(self, peer: int, queue_pair: int) -> Sender:
        settings = connection_settings(self._context, peer)
        with_engine = self._is_with_engine(peer)
        traffic_class = self._context.class_towards(peer)
        connection = Connection(
            peer=peer,
            queue_pair=queue_pair,
            epoch=self._epoch_with(peer),
            traffic_class=traffic_class,
            settings=settings,
            with_engine=with_engine,
            rate=0 if with_engine else self._planned_rate(peer, settings),
        )
        make_sender: Callable[..., Sender] = Sender
        if settings.paths == PathChoice.WEIGHTED and len(self._schedulers) > 1:
            make_sender = partial(WeightedSender, weights=self._weights_towards(peer))
        sender = make_sender(
            self._context,
            connection,
            tx_queues=self._queues_towards(peer),
            reading=self._readings.setdefault(traffic_class, ClassReading(traffic_class)),
            peer_reading=self._reading_of(connection),
            on_give_up=self.abandon,
        )
        sender.is_held = self._unheld is not None and peer not in self._unheld
        self._senders[peer, queue_pair] = sender
        return sender

    def _reading_of(self, connection: Connection) -> PeerReading:
        if connection.peer not in self._peer_readings:
            settings = connection.settings
            path = settings.path
            if connection.with_engine:
                xpu, connections, rate = NO_XPU, 1, path.slowest_rate
            else:
                xpu, connections = self._context.fabric.xpu_of(connection.peer), self._lasting_count
                has_one_rate = path.slowest_rate == path.fastest_rate
                rate = connection.rate if has_one_rate else min(connection.rate, path.slowest_rate)
            self._peer_readings[connection.peer] = PeerReading(
                xpu=xpu,
                window=settings.window_at(connection.rate) * settings.mtu * connections,
                rate=rate,
                round_trip=path.rtt_ps,
            )
        return self._peer_readings[connection.peer]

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

    def _weights_towards(self, peer: int) -> dict[TxQueue, int]:
        weights = self._routes.weights_towards(peer, self._context.site_of)
        return dict(zip(self._queues_towards(peer), weights, strict=True)) if weights else {}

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
        for (peer, _), sender in self._senders.items():
            if isinstance(sender, WeightedSender):
                sender.reweigh(self._weights_towards(peer))
            sender.reroute(self._queues_towards(peer))

    def start_generation(self) -> None:
        """Closes the connections with engines. It must be called whenever the generation changes."""
        self._epochs.clear()
        self.disconnect(self._is_with_engine)

    def disconnect(self, is_chosen: Callable[[int], bool]) -> None:
        """Forgets the connections with the chosen peers, so that the next ones start from nothing."""
        for halves in (self._senders, self._receivers):
            for connection in [each for each in halves if is_chosen(each[0])]:
                halves.pop(connection).close()
        for peer in list(filter(is_chosen, self._lasting)):
            del self._lasting[peer]
            self._given_up.discard(peer)

    def hold(self, except_to: frozenset[int]) -> None:
        self._unheld = except_to
        for (peer, _), sender in self._senders.items():
            sender.is_held = peer not in except_to

    def release(self) -> None:
        """Ends any hold. It is called once the routes have moved."""
        self._unheld = None
        for (peer, _), receiver in self._receivers.items():
            receiver.keep_to([tx_queue.scheduler for tx_queue in self._queues_towards(peer)])
        for sender in list(self._senders.values()):
            sender.release()

    def add_load(self, load: Load) -> None:
        for (peer, _), sender in self._senders.items():
            pair = (self._context.address, peer)
            load.in_flight[pair] = load.in_flight.get(pair, 0) + sender.unacknowledged()
            if sender.frames_held():
                load.busy_connections.add(pair)

    def abandon(self, peer: int) -> None:
        """Closes every connection to a peer that is known to be dead, or that one of them has given up."""
        self._given_up.add(peer)
        for connection in [each for each in self._senders if each[0] == peer]:
            self._senders.pop(connection).close()
            if flow := self._flow_of.pop(connection, 0):
                self._flows.pop((peer, flow), None)
        self._on_unreachable(peer)

    def class_readings(self) -> list[ClassReading]:
        return [replace(reading) for _, reading in sorted(self._readings.items())]

    def peer_readings(self) -> list[PeerReading]:
        """The busiest first."""
        peers = sorted(self._peer_readings.values(), key=lambda each: (-each.payload_bytes, each.xpu))
        longest_waiting = max(peers, key=lambda each: each.window_wait, default=None)
        return [
            replace(each)
            for place, each in enumerate(peers)
            if place < _PEERS_READ or each is longest_waiting
        ]

    def count_notable_senders(self) -> int:
        """How many NICs have sent it a fair part of what it has received."""
        by_peer = self._idle_segments.copy()
        for (peer, _), receiver in self._receivers.items():
            if not self._is_with_engine(peer):
                by_peer[peer] += receiver.segments_received
        received = by_peer.values()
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
        connection = (peer, frame.queue_pair)
        is_of_a_flow = frame.queue_pair >= self._lasting_count
        match kind:
            case header.DATA:
                receiver = self._receivers.get(connection) or self._accept(connection, frame.epoch, scheduler)
                if credit:
                    self._granter.ask(receiver.account, credit)
                if frame.trimmed:
                    receiver.on_trimmed(frame, psn, stamp, scheduler)
                elif receiver.accepts(frame, psn, stamp, scheduler):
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
                if is_of_a_flow:
                    self._shrink_if_idle(connection)
            case FrameKind.ACK:
                # An answer may come after its sender has ended.
                if sender := self._senders.get(connection):
                    sender.on_ack(
                        frame, flags=flags, first_missing=psn, echo=stamp, answered=message, granted=credit
                    )
                    if is_of_a_flow:
                        self._end_flow_if_finished(*connection)
            case FrameKind.PROBE:
                receiver = self._receivers.get(connection) or self._accept(connection, frame.epoch, scheduler)
                if credit:
                    self._granter.ask(receiver.account, credit)
                if flags & PATH_CHECK:
                    receiver.on_path_check(frame, scheduler)
                else:
                    receiver.on_probe(frame, stamp, scheduler)
                if is_of_a_flow:
                    self._shrink_if_idle(connection)
            case FrameKind.TRIMMED:
                if sender := self._senders.get(connection):
                    sender.on_trimmed(psn, stamp)
            case _:
                assert_never(kind)

    def _accept(self, connection: _ConnectionId, epoch: int, scheduler: PortScheduler) -> Receiver:
        peer, queue_pair = connection
        receiver = Receiver(self._context, peer, queue_pair=queue_pair, epoch=epoch, scheduler=scheduler)
        if totals := self._idle_receivers.pop(connection, None):
            receiver.resume(totals)
            self._idle_segments[peer] -= totals.segments
        self._receivers[connection] = receiver
        return receiver

    def _shrink_if_idle(self, connection: _ConnectionId) -> None:
        if self._receivers[connection].is_idle:
            peer, _ = connection
            totals = self._receivers.pop(connection).totals()
            self._idle_receivers[connection] = totals
            self._idle_segments[peer] += totals.segments
