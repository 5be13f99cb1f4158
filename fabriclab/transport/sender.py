"""The sending half of a connection: it cuts messages into segments, and sends them as its window allows.

A sender never pushes a frame. While it may send, it stands in the `TxQueue` of each port that it can use, and
a port that is free pulls its next frame. So a frame's stamp is the time at which it really leaves.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from fabriclab.core.payload import Payload, joined, real_bytes
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame, checksum
from fabriclab.model.readings import ClassReading, PeerReading
from fabriclab.model.telemetry import Trail
from fabriclab.transport.burst_governor import BurstGovernor
from fabriclab.transport.connection import Connection
from fabriclab.transport.header import ACK_FRAME, ACK_MESSAGE, DATA, GAP, HEADER, MARKED, PATH_CHECK
from fabriclab.transport.paths import Paths
from fabriclab.transport.recovery import LossRecovery
from fabriclab.transport.scheduler import TxQueue
from fabriclab.transport.scoreboard import Scoreboard
from fabriclab.transport.segments import Callbacks, Message, Segment
from fabriclab.transport.throttle import Throttle

# New segments may run this many windows ahead of the oldest gap, which bounds the SACK bitmap.
SPAN_WINDOWS = 4
# With bursts, the window holds at least this many, and this many for each port beyond its usual size.
_LEAST_BURSTS_IN_WINDOW = 4
_SPARE_BURSTS_PER_PORT = 2
# A burst is not taken for lost before the wire could have carried this many.
_LEAST_BURSTS_BEFORE_LOSS = 4


class Sender:
    def __init__(
        self,
        context: NetworkContext,
        connection: Connection,
        *,
        tx_queues: list[TxQueue],
        reading: ClassReading,
        peer_reading: PeerReading,
        on_give_up: Callable[[int], None],
    ) -> None:
        settings = connection.settings
        self._context = context
        self._clock = context.queue
        self._address = context.address
        self._connection = connection
        self._settings = settings
        self._reading = reading
        self._peer_reading = peer_reading
        # Since when the next new segment has waited for room in the window.
        self._window_full_since: int | None = None
        self._on_give_up = on_give_up
        self._paths = Paths(context, connection, tx_queues)
        self.idle_queues = deque(self._paths.usable)
        # An engine paces its members with credit of its own, so it needs no congestion control.
        is_controlled = settings.has_controller and not connection.with_engine
        self._throttle = Throttle(context, connection, self._offer) if is_controlled else None
        self._credit = self._throttle.credit if self._throttle else None
        self._scoreboard = Scoreboard()
        self._recovery = LossRecovery(
            context,
            connection,
            sender=self,
            scoreboard=self._scoreboard,
            paths=self._paths,
            throttle=self._throttle,
        )
        self._queued: deque[Message] = deque()
        self._express: deque[Message] = deque()
        self._last_message = 0
        # While its path is about to move, it sends only what has to be sent again.
        self.is_held = False
        # The window is in frames, and `_room` is what is left of it. It grows when bursts do.
        self._usual_window = settings.window_at(connection.rate)
        self._window = self._usual_window
        self._room = self._usual_window
        self._span = SPAN_WINDOWS * self._usual_window
        self._largest_burst = 1
        self._newest_echo = -1
        is_governed = settings.bursts.is_governed and not connection.with_engine
        self._governor = BurstGovernor(settings, self._usual_window) if is_governed else None

    def enqueue(
        self,
        descriptor: bytes,
        payload: Payload,
        *,
        express: bool,
        ack_at_once: bool,
        on_delivered: Callable[[], None] | None,
        burst: int,
        relayed: tuple[int, ...] | None = (),
    ) -> None:
        mtu = self._settings.mtu
        size = len(payload)
        frames = -(-size // mtu) or 1
        segments = -(-frames // burst)
        if burst > self._largest_burst and frames > self._largest_burst and not self._governor:
            self._make_room_for(min(burst, frames))
        self._last_message += 1
        message = Message(
            number=self._last_message,
            descriptor=descriptor,
            payload=payload,
            segments=segments,
            segment_bytes=burst * mtu,
            flags=ACK_MESSAGE if ack_at_once else 0,
            on_delivered=on_delivered,
            unacked=segments,
        )
        if self._context.fabric.watched and relayed is not None and self._is_watched(relayed):
            message.watched_as = relayed
        if not (self._queued or self._express):
            self._window_full_since = self._clock.now if self._room <= 0 else None
        queue = self._express if express else self._queued
        queue.append(message)
        self._reading.payload_bytes += size
        self._peer_reading.payload_bytes += size
        if self._throttle:
            self._reading.controlled_bytes += size
            self._throttle.on_queued(size + frames * self._settings.header)
            self._recovery.watch_for_credit()
        self._offer()

    def _is_watched(self, relayed: tuple[int, ...]) -> bool:
        """A relayed message belongs to the flow between the ends of its way, and not to this leg's."""
        fabric = self._context.fabric
        assert fabric.watched
        if relayed:
            return fabric.watched.has(relayed[0], relayed[-1])
        ends = (self._address, self._connection.peer)
        return fabric.watched.has(*(fabric.xpu_of(end) if fabric.is_nic(end) else end for end in ends))

    def _make_room_for(self, burst: int) -> None:
        """A burst is acknowledged only once it is whole, so the window and the timers must allow for it."""
        self._largest_burst = burst
        if self._settings.window_rate:
            spare = _SPARE_BURSTS_PER_PORT * burst * max(1, len(self._paths.usable))
            window = max(self._window, self._usual_window + spare, _LEAST_BURSTS_IN_WINDOW * burst)
            self._room += window - self._window
            self._window = window
        self._recovery.estimator.allow_for(_LEAST_BURSTS_BEFORE_LOSS * burst * self._settings.frame_time)
        if self._settings.bursts.are_large and self._paths.spraying:
            self._allow_for_deep_queues()

    def _allow_for_deep_queues(self) -> None:
        """Queues grow with large bursts, so one of the paths may hold a whole window more than another."""
        self._recovery.estimator.allow_reordering(self._window * self._settings.frame_time)

    def pack(self, label: bytes, data: Payload, on_delivered: Callable[[], None] | None) -> bool:
        """Adds to the last express message, if that is a packed one and has room in its one frame."""
        if not self._express:
            return False
        last = self._express[-1]
        callbacks = last.on_delivered
        if not isinstance(callbacks, Callbacks) or len(last.payload) + len(data) > self._settings.mtu:
            return False
        if on_delivered:
            callbacks.append(on_delivered)
        last.descriptor += label
        last.payload = joined([last.payload, data])
        if self._throttle:
            self._throttle.on_queued(len(data))
        return True

    def reroute(self, routed: list[TxQueue] | None = None) -> None:
        """Chooses its ports again, from among `routed` if the routes have changed."""
        before = self._paths.usable
        self._paths.choose(routed)
        if self._paths.usable == before:
            return
        for tx_queue in before:
            if tx_queue not in self.idle_queues:
                tx_queue.ready.remove(self)
        self.idle_queues.clear()
        self.idle_queues.extend(self._paths.usable)
        self._offer()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._offer()

    def _offer(self) -> None:
        """Joins the ports' queues, for as long as it has something that it may send."""
        while self.idle_queues and self.can_send():
            tx_queue = self.idle_queues.popleft()
            tx_queue.ready.append(self)
            tx_queue.kick()
        if self._credit and self._credit.must_ask():
            self._credit.ask()
            self._recovery.send_probe()

    def can_send(self) -> bool:
        scoreboard = self._scoreboard
        resends = scoreboard.resends
        # A segment that was taken for lost may have been acknowledged since.
        while resends and resends[0].psn not in scoreboard.lost:
            resends.popleft()
        restart_window = self._recovery.restart_window
        if restart_window and len(scoreboard.in_flight) >= restart_window:
            return False
        if not resends:
            if self._room <= 0 or self.is_held or not (self._queued or self._express):
                return False
            if scoreboard.next_psn - scoreboard.base >= self._span:
                return False
        return self._throttle is None or self._throttle.allows()

    def next_frame(self, tx_queue: TxQueue) -> Frame:
        """Called by a port that is free, and only just after `can_send` was true."""
        scoreboard = self._scoreboard
        if scoreboard.resends:
            return self._next_resend(tx_queue)
        psn = scoreboard.next_psn
        if psn == scoreboard.base:
            self._recovery.start_timer()
        scoreboard.next_psn = psn + 1
        segment = self._cut_segment(psn, tx_queue)
        self._room -= segment.frames
        if self._window_full_since is not None:
            self._peer_reading.window_wait += self._clock.now - self._window_full_since
        self._window_full_since = self._clock.now if self._room <= 0 else None
        # A sender that must wait after this frame asks for its acknowledgement at once.
        must_wait = self._room <= 0 or self._recovery.restart_window
        flags = ACK_FRAME if must_wait else segment.message.flags
        entropy = 0 if self._paths.spraying else self._paths.entropy()
        return self._launch(segment, flags, entropy)

    def _cut_segment(self, psn: int, tx_queue: TxQueue) -> Segment:
        queue = self._express or self._queued
        message = queue[0]
        index = message.next_index
        if self._governor and not index:
            self._cut_anew(message, self._governor.allowed)
        message.next_index = index + 1
        if index + 1 == message.segments:
            queue.popleft()
        payload = message.payload
        if message.segments > 1:
            start = index * message.segment_bytes
            payload = payload[start : start + message.segment_bytes]
        settings = self._settings
        length = len(payload)
        frames = 1 if length <= settings.mtu else -(-length // settings.mtu)
        size = length + frames * settings.header
        return Segment(
            psn=psn,
            message=message,
            index=index,
            tx_queue=tx_queue,
            payload=payload,
            frames=frames,
            size=size,
        )

    def _cut_anew(self, message: Message, most_frames: int) -> None:
        """A message may have waited long in the queue, so its bursts are chosen only as it starts."""
        mtu = self._settings.mtu
        frames = -(-len(message.payload) // mtu) or 1
        burst = min(message.segment_bytes // mtu, most_frames, frames)
        message.segment_bytes = burst * mtu
        message.segments = -(-frames // burst)
        message.unacked = message.segments
        if most_frames < self._largest_burst:
            self._room -= self._window - self._usual_window
            self._window = self._usual_window
            self._largest_burst = 1
        if burst > self._largest_burst:
            self._make_room_for(burst)

    def _next_resend(self, tx_queue: TxQueue) -> Frame:
        segment = self._scoreboard.resends.popleft()
        segment.tx_queue = tx_queue
        frame = self.retransmit(segment)
        assert frame, "can_send has dropped the resends that were acknowledged"
        return frame

    def retransmit(self, segment: Segment) -> Frame | None:
        """None if the segment has been acknowledged while it waited for the wire."""
        if self._scoreboard.lost.pop(segment.psn, None) is None:
            return None
        segment.resent = True
        self._context.counters.retransmitted += segment.frames
        self._context.debug("retransmit", peer=self._connection.peer, psn=segment.psn)
        return self._launch(segment, ACK_FRAME, self._paths.entropy())

    def _launch(self, segment: Segment, flags: int, entropy: int) -> Frame:
        """Puts a segment in flight, and makes its frame."""
        now = self._clock.now
        segment.sent = now
        segment.entropy = entropy
        self._scoreboard.in_flight[segment.psn] = segment
        wanted = 0
        if self._throttle:
            is_cwnd_full = self._throttle.on_sent(segment.size)
            if is_cwnd_full:
                flags |= ACK_FRAME
            if self._credit:
                wanted = self._credit.ask()
        source = self._address
        message = segment.message
        index = segment.index
        header = HEADER.pack(
            DATA, flags, source, segment.psn, now, message.number, index, message.segments, wanted
        )
        if index == 0:
            header += message.descriptor
        connection = self._connection
        payload = segment.payload
        frame = Frame(
            src=source,
            dst=connection.peer,
            traffic_class=connection.traffic_class,
            is_data=True,
            size=segment.size,
            entropy=entropy,
            epoch=connection.epoch,
            header=header,
            payload=payload,
            crc=checksum(header, payload),
            count=segment.frames,
            queue_pair=connection.queue_pair,
        )
        if self._settings.telemetry:
            frame.hops = ()
        if message.watched_as is not None:
            frame.trail = Trail(launched=now, relayed=message.watched_as)
        return frame

    def on_ack(
        self, frame: Frame, *, flags: int, first_missing: int, echo: int, answered: int, granted: int
    ) -> None:
        """The arguments are the fields of the acknowledgement's header, which `header` describes."""
        recovery = self._recovery
        if flags & PATH_CHECK:
            recovery.on_path_check_answered(is_marked=bool(flags & MARKED))
            return
        if flags & MARKED:
            self._paths.congested(frame.entropy)
        elif frame.entropy:
            self._paths.answered(frame.entropy)
        recovery.on_heard()
        if echo > self._newest_echo:
            self._newest_echo = echo
            self._sample_rtt(self._clock.now - echo)
        has_moved = first_missing > self._scoreboard.base
        for psn in self._scoreboard.newly_acknowledged(first_missing, real_bytes(frame.payload)):
            self._retire(psn, echo)
        if has_moved:
            recovery.on_progress()
        if self._throttle:
            self._throttle.on_ack(frame, flags, answered, granted)
        if self._governor:
            self._look_for_contention(self._governor, flags, answered)
        recovery.detect_losses(echo, is_nak=flags & GAP != 0)
        if self._clock.now >= self._paths.review_at:
            self.reroute()
        self._offer()

    def _look_for_contention(self, governor: BurstGovernor, flags: int, answered: int) -> None:
        if flags & MARKED or (self._throttle and self._throttle.is_below_line_rate):
            governor.on_contention()
        elif answered:
            governor.on_rtt(self._clock.now - answered)

    def _sample_rtt(self, rtt_ps: int) -> None:
        self._recovery.estimator.sample(rtt_ps)
        reading = self._reading
        reading.round_trips += 1
        reading.round_trip_total += rtt_ps
        if rtt_ps > reading.round_trip_most:
            reading.round_trip_most = rtt_ps

    def _retire(self, psn: int, echo: int) -> None:
        """Frees an acknowledged segment's place in the windows, unless an earlier SACK has done so."""
        segment = self._scoreboard.in_flight.pop(psn, None)
        was_taken_for_lost = segment is None
        if segment is None:
            segment = self._scoreboard.lost.pop(psn, None)
            if segment is None:
                return
        if self._throttle:
            self._throttle.on_acknowledged(segment.size, was_taken_for_lost)
        if segment.resent and echo < segment.sent:
            # The receiver had it before the second copy can have arrived.
            self._recovery.estimator.on_spurious_retransmit()
        if self._paths.has_seen_trouble and segment.entropy is not None:
            self._paths.arrived(segment.tx_queue)
        self._room += segment.frames
        if self._governor:
            self._governor.on_acknowledged(segment.frames)
        if self._recovery.restart_window:
            self._recovery.grow_restart_window(self._window)
        message = segment.message
        message.unacked -= 1
        if not message.unacked and message.on_delivered:
            message.on_delivered()

    def on_trimmed(self, psn: int, stamp: int) -> None:
        segment = self._scoreboard.in_flight.get(psn)
        # The NACK of an earlier copy says nothing about the one that is in flight.
        if segment and segment.sent == stamp:
            self._recovery.on_trimmed(segment)
            if self._governor:
                self._governor.on_contention()
            self._offer()

    def give_up(self) -> None:
        """Its endpoint then closes it, with every other connection to that peer."""
        self._on_give_up(self._connection.peer)

    def close(self) -> None:
        """Drops whatever is unsent or unacknowledged."""
        self._recovery.stop_timer()
        self._queued.clear()
        self._express.clear()
        self._scoreboard.clear()

    def unacknowledged(self) -> int:
        return len(self._scoreboard.in_flight) + len(self._scoreboard.lost)

    def frames_held(self) -> int:
        return len(self._queued) + len(self._express) + self.unacknowledged()
