"""The sending half of a connection: a bounded window, and selective retransmit or go-back-N.

A frame counts as lost when one sent well after it has arrived, as in TCP's RACK. A timeout resends
nothing by itself. It sends an empty probe, whose answer shows what is missing, so a queue that is
merely long never causes a retransmission.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from fabriclab.core.units import NEVER
from fabriclab.model.counters import Activity
from fabriclab.model.device import Context
from fabriclab.model.frames import CONTROL_CLASS, NO_BYTES, Frame, checksum, joined
from fabriclab.model.management import GaveUp, Silent
from fabriclab.model.readings import ClassReading
from fabriclab.transport.header import ACK_FRAME, ACK_MESSAGE, DATA, GAP, HEADER, MARKED, PATH_CHECK, PROBE
from fabriclab.transport.liveness import Liveness
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.paths import Paths
from fabriclab.transport.rto import RtoEstimator
from fabriclab.transport.scheduler import TxQueue
from fabriclab.transport.segments import Message, Segment
from fabriclab.transport.throttle import Throttle

# New frames may run this many windows ahead of the oldest gap, which bounds the receiver's bitmap.
_SPAN_WINDOWS = 4
_BURSTS_OF_PATIENCE = 4
# The manager hears of a silence at this timeout, and again every so many.
_FIRST_COMPLAINT = 5
_COMPLAINT_EVERY = 16
# A connection with one path takes another each time that its oldest frame has been lost this often.
_LOSSES_TO_MOVE = 4
_LOSSES_TO_SLOW = 3


class Sender:
    def __init__(
        self,
        context: Context,
        peer: int,
        epoch: int,
        lanes: list[TxQueue],
        rate: int,
        on_give_up: Callable[[int], None],
        reading: ClassReading,
    ) -> None:
        """`rate` is that of the cables that it may use, or 0 with an engine."""
        self._paths = Paths(context, peer, lanes)
        self.parked = deque(self._paths.usable)
        self.dead = False
        self._context = context
        self._clock = context.queue
        self._settings = connection_settings(context, peer)
        self._address = context.address
        self._peer = peer
        self._mtu = self._settings.mtu
        self._epoch = epoch
        with_engine = max(peer, context.address) >= context.fabric.xpus
        self._liveness = Liveness(context, reading.traffic_class, with_engine=with_engine)
        self._on_give_up = on_give_up
        is_background = not context.fabric.background.isdisjoint((context.address, peer))
        self._activity = Activity() if is_background else context.runtime.activity
        self._reading = reading
        self._class = reading.traffic_class
        # An engine has a credit of its own.
        is_controlled = self._settings.has_controller and not with_engine
        self._throttle = Throttle(context, self._settings, rate, self._offer) if is_controlled else None
        self._hops: tuple[()] | None = () if self._settings.telemetry else None
        self._timing = RtoEstimator(self._settings, 0 if with_engine else self._settings.least_timeout)
        self._timer = context.timer(self._on_timeout)
        self._queued: deque[Message] = deque()
        self._express: deque[Message] = deque()
        self._messages = 0
        self._next_psn = 0
        # Every sequence number below `_base` is acknowledged, and so is each set bit above it.
        self._base = 0
        self._acked_bits = 0
        # In order of last transmission.
        self._in_flight: dict[int, Segment] = {}
        self._lost: dict[int, Segment] = {}
        # Those of the lost that wait their turn, in order and under congestion control.
        self._resends: deque[Segment] = deque()
        # Frames that may still be sent before the window is full.
        self._room = self._window = self._usual_window = self._settings.window_at(rate)
        self._burst = 1
        self._span = _SPAN_WINDOWS * self._room
        # How often the oldest frame has been found lost.
        self._oldest_losses = 0
        # The pieces that may be in flight since a loss. 0 while there is no such limit.
        self._restart_window = 0
        self._newest_echo = -1

    def enqueue(
        self,
        descriptor: bytes,
        payload: memoryview,
        express: bool,
        ack_at_once: bool,
        on_delivered: Callable[[], None] | None,
        burst: int,
    ) -> None:
        self._messages += 1
        self._reading.payload_bytes += len(payload)
        step = burst * self._mtu
        frames = -(-len(payload) // self._mtu) or 1
        pieces = -(-frames // burst)
        flags = ACK_MESSAGE if ack_at_once else 0
        if burst > self._burst and frames > self._burst:
            self._make_room_for(min(burst, frames))
        message = Message(self._messages, descriptor, payload, pieces, step, flags, on_delivered, pieces)
        (self._express if express else self._queued).append(message)
        if self._throttle:
            self._reading.controlled_bytes += len(payload)
            self._throttle.expect(len(payload) + frames * self._settings.header)
            self._watch_for_credit()
        self._offer()

    def _make_room_for(self, burst: int) -> None:
        """A burst is acknowledged only once it is whole, so the window and the timers must allow for that."""
        settings = self._settings
        self._burst = burst
        if settings.window_rate:
            # Each port that it uses has bursts of its own under way.
            under_way = 2 * burst * max(1, len(self._paths.usable))
            growth = max(0, self._usual_window + under_way - self._window, 4 * burst - self._window)
            self._window = self._window + growth
            self._room = self._room + growth
        self._timing.allow_for(_BURSTS_OF_PATIENCE * burst * settings.frame_time)

    def pack(self, data: memoryview) -> bool:
        """Adds to the last express message, if that has no descriptor and room in its one frame."""
        last = self._express[-1] if self._express else None
        if last is None or last.descriptor or len(last.payload) + len(data) > self._settings.mtu:
            return False
        last.payload = joined([last.payload, data])
        if self._throttle:
            self._throttle.expect(len(data))
        return True

    def reroute(self, routed: list[TxQueue] | None = None) -> None:
        before = self._paths.usable
        self._paths.choose(routed)
        if self._paths.usable != before:
            self._leave(before)
            self.parked.extend(self._paths.usable)
            self._offer()

    def _leave(self, lanes: list[TxQueue]) -> None:
        for lane in lanes:
            if lane not in self.parked:
                lane.ready.remove(self)
        self.parked.clear()

    def _offer(self) -> None:
        while self.parked and self.can_send():
            lane = self.parked.popleft()
            lane.ready.append(self)
            lane.kick()
        if self._throttle and self._throttle.must_ask():
            self._throttle.ask()
            self._send_probe()

    def can_send(self) -> bool:
        while self._resends and self._resends[0].psn not in self._lost:
            self._resends.popleft()
        if self._restart_window and len(self._in_flight) >= self._restart_window:
            return False
        if self._resends or (
            self._room > 0 and (self._queued or self._express) and self._next_psn - self._base < self._span
        ):
            return self._throttle is None or self._throttle.allows()
        return False

    def next_frame(self, lane: TxQueue) -> Frame:
        if self._resends:
            self._resends[0].lane = lane
            frame = self._resend(self._resends.popleft())
            assert frame
            return frame
        queue = self._express or self._queued
        psn = self._next_psn
        message = queue[0]
        index = message.cut
        step = message.step
        payload = (
            message.payload[index * step : (index + 1) * step] if message.pieces > 1 else message.payload
        )
        length = len(payload)
        frames = 1 if length <= self._mtu else -(-length // self._mtu)
        piece = Segment(psn, message, index, lane, payload, frames, length + frames * self._settings.header)
        message.cut = index + 1
        if message.cut == message.pieces:
            queue.popleft()
        if psn == self._base:
            self._liveness.start(self._clock.now)
            self._restart_timer()
        self._next_psn = psn + 1
        self._room -= frames
        entropy = 0 if self._paths.spraying else self._paths.entropy()
        may_go_on = self._room > 0 and not self._restart_window
        return self._launch(piece, message.flags if may_go_on else ACK_FRAME, entropy)

    def _launch(self, piece: Segment, flags: int, entropy: int) -> Frame:
        message = piece.message
        index = piece.index
        payload = piece.payload
        source = self._address
        wanted = 0
        piece.sent = now = self._clock.now
        piece.entropy = entropy
        self._in_flight[piece.psn] = piece
        if self._throttle:
            flags |= ACK_FRAME * self._throttle.spend(piece.size)
            wanted = self._throttle.ask()
        header = HEADER.pack(
            DATA, flags, source, piece.psn, now, message.number, index, message.pieces, wanted
        )
        if not index:
            header += message.descriptor
        crc = checksum(header, payload)
        frame = Frame(
            source,
            self._peer,
            self._class,
            True,
            piece.size,
            entropy,
            self._epoch,
            header,
            payload,
            crc,
            piece.frames,
        )
        frame.hops = self._hops
        return frame

    def on_ack(
        self, frame: Frame, flags: int, first_missing: int, echo: int, answered: int, credit: int
    ) -> None:
        if self.dead:
            return
        if flags & PATH_CHECK:
            is_starved = bool(flags & MARKED) or any(
                lane.port.starves(self._class) for lane in self._paths.usable
            )
            self._liveness.on_check_answered(self._clock.now, is_starved=is_starved)
            return
        if flags & MARKED:
            self._paths.congested(frame.entropy)
        elif frame.entropy:
            self._paths.answered(frame.entropy)
        liveness = self._liveness
        liveness.heard_at = now = self._clock.now
        self._timing.backoffs = 0
        if echo > self._newest_echo:
            self._newest_echo = echo
            self._timing.sample(round_trip := now - echo)
            reading = self._reading
            reading.round_trips += 1
            reading.round_trip_total += round_trip
            if round_trip > reading.round_trip_most:
                reading.round_trip_most = round_trip
        if first_missing > self._base:
            for psn in range(self._base, first_missing):
                self._retire(psn, echo)
            self._acked_bits >>= first_missing - self._base
            self._base = first_missing
            liveness.moved_at = now
            self._activity.deliveries += 1
            self._oldest_losses = 0
        fresh = int.from_bytes(frame.payload) >> self._base - first_missing & ~self._acked_bits
        self._acked_bits |= fresh
        while fresh:
            self._retire(self._base + (fresh & -fresh).bit_length() - 1, echo)
            fresh &= fresh - 1
        if self._throttle:
            self._throttle.on_ack(frame, flags, answered, credit)
        if self._base == self._next_psn:
            self._timer.clear()
            self._watch_for_credit()
        else:
            self._restart_timer()
            self._repair(sent_before=echo if flags & GAP else echo - self._timing.reorder_allowance)
        if now >= self._paths.review_at:
            self.reroute()
        self._offer()

    def on_trimmed(self, psn: int, stamp: int) -> None:
        piece = self._in_flight.get(psn)
        if piece and piece.sent == stamp:
            self._liveness.heard_at = self._clock.now
            self._timing.backoffs = 0
            self._paths.congested(piece.entropy or 0)
            self._lose([piece], "trimmed")
            self._offer()

    def _watch_for_credit(self) -> None:
        """With nothing in flight, only a probe can ask for credit, or find that a grant was lost."""
        if self._throttle and self._throttle.lacks_credit and self._timer.deadline == NEVER:
            self._liveness.start(self._clock.now)
            self._restart_timer()

    def _retire(self, psn: int, echo: int) -> None:
        piece = self._in_flight.pop(psn, None)
        was_lost = piece is None
        if piece is None and (piece := self._lost.pop(psn, None)) is None:
            return
        if self._throttle:
            self._throttle.arrived(piece.size, was_lost)
        if piece.resent and echo < piece.sent:
            self._timing.resent_needlessly()
        if self._paths.troubled and piece.entropy is not None:
            self._paths.arrived(piece.lane)
        self._room += piece.frames
        if self._restart_window:
            self._restart_window = self._restart_window + 1 if self._restart_window < self._window else 0
        message = piece.message
        message.unacked -= 1
        if not message.unacked and message.on_delivered:
            message.on_delivered()

    def _repair(self, sent_before: int) -> None:
        lost = []
        for piece in self._in_flight.values():
            if piece.sent >= sent_before:
                break
            lost.append(piece)
        # After a gap, go-back-N loses the rest by itself, which says nothing of their path.
        for piece in lost[: 1 if self._settings.go_back_n else None]:
            self._note_miss(piece)
        if any(piece.psn == self._base for piece in lost):
            self._on_oldest_lost()
        if lost:
            self._lose(lost, "lost")

    def _on_oldest_lost(self) -> None:
        """Probes may well be answered on a path that loses every full frame, so timeouts would not tell."""
        self._oldest_losses += 1
        self._activity.retries += 1
        losses = self._oldest_losses
        self._timing.backoffs = max(0, losses - _LOSSES_TO_MOVE)
        self._restart_timer()
        self._complain_at(losses)
        self._check_path_if_due()
        if not losses % _LOSSES_TO_MOVE and self._paths.moves_on(losses):
            self.reroute()

    def _lose(self, pieces: list[Segment], how: str) -> None:
        # Sending again at full rate would fill the queues with frames that are of no use: under go-back-N
        # after any loss, and otherwise where resent frames are lost too. So it starts again slowly.
        if self._settings.go_back_n or self._oldest_losses >= _LOSSES_TO_SLOW:
            self._restart_window = max(1, len(self._in_flight) // 2)
        if self._settings.go_back_n:
            # The receiver throws away whatever follows a gap.
            first = min(piece.psn for piece in pieces)
            pieces = [piece for piece in self._in_flight.values() if piece.psn >= first]
        for piece in pieces:
            self._lost[piece.psn] = self._in_flight.pop(piece.psn)
            if self._throttle:
                self._throttle.lost(piece.size, piece.sent, how)
        if self._settings.go_back_n:
            self._resends = deque(self._lost[psn] for psn in sorted(self._lost))
        elif self._throttle or self._restart_window:
            self._resends.extend(pieces)
        else:
            for piece in pieces:
                piece.lane = self._paths.lane_after(piece.lane)
                piece.lane.repairs.append(partial(self._resend, piece))
                piece.lane.kick()

    def _note_miss(self, piece: Segment) -> None:
        if piece.entropy is not None:
            self._paths.missed(piece.lane, piece.entropy, piece.sent)
            piece.entropy = None
            if self._paths.review_at != NEVER:
                self.reroute()

    def _resend(self, piece: Segment) -> Frame | None:
        if self._lost.pop(piece.psn, None) is None:
            return None
        piece.resent = True
        self._context.counters.retransmitted += piece.frames
        self._context.debug("retransmit", peer=self._peer, psn=piece.psn)
        return self._launch(piece, ACK_FRAME, self._paths.entropy())

    def _restart_timer(self) -> None:
        now = self._clock.now
        stalled_since = self._liveness.stalled_since
        give_up = self._liveness.give_up
        half_way = stalled_since + give_up // 2
        due = now + self._timing.timeout()
        if due > half_way:
            # One round trip measured across a pause can make the timeout as long as `give_up`.
            soon = max(half_way, now + self._timing.last_chance_interval())
            due = max(now, min(due, soon, stalled_since + give_up))
        self._timer.set(due)

    def _on_timeout(self) -> None:
        context = self._context
        now = self._clock.now
        if now >= self._liveness.stalled_since + self._liveness.give_up:
            context.info("gave up on a silent peer", peer=self._peer)
            context.runtime.report(GaveUp(now, context.address, self._peer))
            self._activity.deliveries += 1
            self.close()
            self._on_give_up(self._peer)
            return
        context.counters.timeouts += 1
        self._activity.retries += 1
        self._timing.backoffs += 1
        self._complain_at(self._timing.backoffs)
        self._restart_timer()
        if self._in_flight:
            self._note_miss(next(iter(self._in_flight.values())))
            if self._throttle:
                self._throttle.timed_out()
        if self._paths.moves_on(self._timing.backoffs):
            self.reroute()
        self._send_probe()
        self._check_path_if_due()

    def _complain_at(self, failures: int) -> None:
        if failures % _COMPLAINT_EVERY == _FIRST_COMPLAINT:
            self._context.runtime.report(Silent(self._clock.now, self._address, self._peer))

    def _check_path_if_due(self) -> None:
        if not self._liveness.takes_check(self._clock.now):
            return
        lane, entropy = self._paths.for_probe()
        header = HEADER.pack(PROBE, PATH_CHECK, self._address, 0, 0, 0, 0, 0, 0)
        check = Frame(
            src=self._address,
            dst=self._peer,
            traffic_class=CONTROL_CLASS,
            is_data=False,
            size=max(
                (piece.size // piece.frames for piece in self._unacknowledged()),
                default=self._settings.header,
            ),
            entropy=entropy,
            epoch=self._epoch,
            header=header,
            payload=NO_BYTES,
            crc=checksum(header, NO_BYTES),
            checked_class=self._class,
        )
        lane.port.acks.append(check)
        lane.kick()

    def _unacknowledged(self) -> list[Segment]:
        return [*self._in_flight.values(), *self._lost.values()]

    def _send_probe(self) -> None:
        lane, entropy = self._paths.for_probe()
        lane.repairs.append(partial(self._probe, entropy))
        lane.kick()

    def _probe(self, entropy: int) -> Frame | None:
        if self._timer.deadline == NEVER:
            return None
        source = self._context.address
        wanted = self._throttle.ask() if self._throttle else 0
        header = HEADER.pack(PROBE, 0, source, 0, self._clock.now, 0, 0, 0, wanted)
        size = self._settings.header
        crc = checksum(header, NO_BYTES)
        # It rides the class of the data, so that it cannot overtake the frames it asks about.
        return Frame(
            source, self._peer, self._class, False, size, entropy, self._epoch, header, NO_BYTES, crc
        )

    def close(self) -> None:
        """Drops whatever is unsent or unacknowledged."""
        self.dead = True
        self._timer.clear()
        for held in (self._queued, self._express, self._in_flight, self._lost, self._resends):
            held.clear()

    def frames_held(self) -> int:
        return len(self._queued) + len(self._express) + len(self._in_flight) + len(self._lost)
