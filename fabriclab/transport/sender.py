"""The sending half of a connection: a bounded window and selective retransmit.

A frame counts as lost when one sent well after it has arrived, as in TCP's RACK. A timeout resends
nothing by itself. It sends an empty probe, whose answer shows what is missing, so a queue that is
merely long never causes a retransmission.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from fabriclab.core.device import Context
from fabriclab.core.frames import DATA_CLASS, NO_BYTES, Frame, checksum, joined
from fabriclab.core.management import GaveUp, Silent
from fabriclab.core.units import NEVER
from fabriclab.transport.header import ACK_FRAME, ACK_MESSAGE, DATA, HEADER, PROBE
from fabriclab.transport.lane import Lane
from fabriclab.transport.paths import Paths
from fabriclab.transport.timing import Timing

# New frames may run this many windows ahead of the oldest gap, which bounds the receiver's bitmap.
_SPAN_WINDOWS = 4
# The manager hears of a silence at this timeout, and again every so many.
_FIRST_COMPLAINT, _COMPLAINT_EVERY = 5, 16


class _Message:
    __slots__ = ("cut", "descriptor", "flags", "frames", "number", "on_delivered", "payload", "unacked")

    def __init__(
        self,
        number: int,
        descriptor: bytes,
        payload: memoryview,
        frames: int,
        flags: int,
        on_delivered: Callable[[], None] | None,
    ) -> None:
        self.number = number
        self.descriptor = descriptor
        self.payload = payload
        self.frames = self.unacked = frames
        self.flags = flags
        self.on_delivered = on_delivered
        self.cut = 0


class _Piece:
    """One frame's share of a message, from its first transmission until it is acknowledged."""

    __slots__ = ("entropy", "index", "lane", "message", "psn", "resent", "sent")

    sent: int
    # None once it has timed out: its arrival then says nothing good about its path.
    entropy: int | None

    def __init__(self, psn: int, message: _Message, index: int, lane: Lane) -> None:
        self.psn = psn
        self.message = message
        self.index = index
        self.lane = lane
        self.resent = False


class Sender:
    def __init__(
        self, context: Context, peer: int, epoch: int, lanes: list[Lane], on_give_up: Callable[[int], None]
    ) -> None:
        self._paths = Paths(context, peer, lanes)
        self.parked = deque(self._paths.usable)
        self.dead = False
        self._context = context
        self._clock = context.queue
        self._settings = context.fabric.transport
        self._peer = peer
        self._epoch = epoch
        # An engine is left sooner, since the hosts that stand in for it may wait as long again.
        with_engine = max(peer, context.address) >= context.fabric.xpus
        self._patience = self._settings.give_up // (2 if with_engine else 1)
        self._on_give_up = on_give_up
        self._timing = Timing(self._settings)
        self._timer = context.timer(self._on_timeout)
        self._queued: deque[_Message] = deque()
        self._express: deque[_Message] = deque()
        self._messages = 0
        self._next_psn = 0
        # Every sequence number below `_base` is acknowledged, and so is each set bit above it.
        self._base = 0
        self._acked_bits = 0
        # In order of last transmission.
        self._in_flight: dict[int, _Piece] = {}
        self._lost: dict[int, _Piece] = {}
        # Frames that may still be sent before the window is full.
        self._room = self._settings.window
        self._span = _SPAN_WINDOWS * self._settings.window
        self._heard_at = 0
        self._newest_echo = -1

    def enqueue(
        self,
        descriptor: bytes,
        payload: memoryview,
        express: bool,
        ack_at_once: bool,
        on_delivered: Callable[[], None] | None,
    ) -> None:
        self._messages += 1
        frames = -(-len(payload) // self._settings.mtu) or 1
        flags = ACK_MESSAGE if ack_at_once else 0
        message = _Message(self._messages, descriptor, payload, frames, flags, on_delivered)
        (self._express if express else self._queued).append(message)
        self._offer()

    def pack(self, data: memoryview) -> bool:
        """Adds to the last express message, if that has no descriptor and room in its one frame."""
        last = self._express[-1] if self._express else None
        if last is None or last.descriptor or len(last.payload) + len(data) > self._settings.mtu:
            return False
        last.payload = joined([last.payload, data])
        return True

    def reroute(self, routed: list[Lane] | None = None) -> None:
        before = self._paths.usable
        self._paths.choose(routed)
        if self._paths.usable != before:
            self._leave(before)
            self.parked.extend(self._paths.usable)
            self._offer()

    def _leave(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            if lane not in self.parked:
                lane.ready.remove(self)
        self.parked.clear()

    def _offer(self) -> None:
        while self.parked and self.can_send():
            lane = self.parked.popleft()
            lane.ready.append(self)
            lane.kick()

    def can_send(self) -> bool:
        if self._queued or self._express:
            return self._room > 0 and self._next_psn - self._base < self._span
        return False

    def next_frame(self, lane: Lane) -> Frame:
        queue = self._express or self._queued
        message = queue[0]
        piece = _Piece(self._next_psn, message, message.cut, lane)
        message.cut += 1
        if message.cut == message.frames:
            queue.popleft()
        if self._next_psn == self._base:
            self._heard_at = self._clock.now
            self._restart_timer()
        self._next_psn += 1
        self._room -= 1
        entropy = 0 if self._paths.spraying else self._paths.entropy()
        return self._launch(piece, message.flags if self._room else ACK_FRAME, entropy)

    def _launch(self, piece: _Piece, flags: int, entropy: int) -> Frame:
        message, index, settings = piece.message, piece.index, self._settings
        piece.sent = now = self._clock.now
        piece.entropy = entropy
        self._in_flight[piece.psn] = piece
        source = self._context.address
        header = HEADER.pack(DATA, flags, source, piece.psn, now, message.number, index, message.frames)
        payload = message.payload
        if message.frames > 1:
            payload = payload[index * settings.mtu : (index + 1) * settings.mtu]
        if not index:
            header += message.descriptor
        size, crc = settings.header + len(payload), checksum(header, payload)
        return Frame(self._peer, DATA_CLASS, True, size, entropy, self._epoch, header, payload, crc)

    def on_ack(self, first_missing: int, bitmap: int, echo: int, entropy: int) -> None:
        if self.dead:
            return
        if entropy:
            self._paths.answered(entropy)
        self._heard_at = now = self._clock.now
        self._timing.backoffs = 0
        if echo > self._newest_echo:
            self._newest_echo = echo
            self._timing.sample(now - echo)
        if first_missing > self._base:
            for psn in range(self._base, first_missing):
                self._retire(psn, echo)
            self._acked_bits >>= first_missing - self._base
            self._base = first_missing
        fresh = bitmap >> self._base - first_missing & ~self._acked_bits
        self._acked_bits |= fresh
        while fresh:
            self._retire(self._base + (fresh & -fresh).bit_length() - 1, echo)
            fresh &= fresh - 1
        if self._base == self._next_psn:
            self._timer.clear()
        else:
            self._restart_timer()
            self._repair(sent_before=echo - self._timing.reorder_allowance)
        if now >= self._paths.review_at:
            self.reroute()
        self._offer()

    def _retire(self, psn: int, echo: int) -> None:
        piece = self._in_flight.pop(psn, None) or self._lost.pop(psn, None)
        if piece is None:
            return
        if piece.resent and echo < piece.sent:
            self._timing.resent_needlessly()
        if self._paths.troubled and piece.entropy is not None:
            self._paths.arrived(piece.lane)
        self._room += 1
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
        for piece in lost:
            self._lost[piece.psn] = self._in_flight.pop(piece.psn)
            self._note_miss(piece)
            piece.lane = self._paths.lane_after(piece.lane)
            piece.lane.repairs.append(partial(self._resend, piece))
            piece.lane.kick()

    def _note_miss(self, piece: _Piece) -> None:
        if piece.entropy is not None:
            self._paths.missed(piece.lane, piece.entropy, piece.sent)
            piece.entropy = None
            if self._paths.review_at != NEVER:
                self.reroute()

    def _resend(self, piece: _Piece) -> Frame | None:
        if self._lost.pop(piece.psn, None) is None:
            return None
        piece.resent = True
        self._context.counters.retransmitted += 1
        self._context.debug("retransmit", peer=self._peer, psn=piece.psn)
        return self._launch(piece, ACK_FRAME, self._paths.entropy())

    def _restart_timer(self) -> None:
        self._timer.set(min(self._clock.now + self._timing.timeout(), self._heard_at + self._patience))

    def _on_timeout(self) -> None:
        context, now = self._context, self._clock.now
        if now >= self._heard_at + self._patience:
            context.info("gave up on a silent peer", peer=self._peer)
            context.runtime.report(GaveUp(now, context.address, self._peer))
            self.close()
            self._on_give_up(self._peer)
            return
        context.counters.timeouts += 1
        self._timing.backoffs += 1
        if self._timing.backoffs % _COMPLAINT_EVERY == _FIRST_COMPLAINT:
            context.runtime.report(Silent(now, context.address, self._peer))
        self._restart_timer()
        if self._in_flight:
            self._note_miss(next(iter(self._in_flight.values())))
        lane, entropy = self._paths.for_probe()
        lane.repairs.append(partial(self._probe, entropy))
        lane.kick()

    def _probe(self, entropy: int) -> Frame | None:
        if not self._in_flight:
            return None
        settings = self._settings
        header = HEADER.pack(PROBE, 0, self._context.address, 0, self._clock.now, 0, 0, 0)
        crc = checksum(header, NO_BYTES)
        # It rides the data class, so that it cannot overtake the frames it asks about.
        return Frame(
            self._peer, DATA_CLASS, False, settings.header, entropy, self._epoch, header, NO_BYTES, crc
        )

    def close(self) -> None:
        """Drops whatever is unsent or unacknowledged."""
        self.dead = True
        self._timer.clear()
        for held in (self._queued, self._express, self._in_flight, self._lost):
            held.clear()

    def frames_held(self) -> int:
        return len(self._queued) + len(self._express) + len(self._in_flight) + len(self._lost)
