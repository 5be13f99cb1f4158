"""Link-level retry: a cable resends its own losses, from a bounded buffer, by going back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from fabriclab.model.device import Context
from fabriclab.model.frames import LINK_ACK, LINK_NACK, Frame, checksum
from fabriclab.model.settings import LinkLayer

# Timeouts in a row, after which the buffer is given up and the transport has to see to its frames.
_MAX_REPLAYS = 8
_MAX_GROWTH = 64
_ACKS_PER_BUFFER = 6


class RetrySender:
    def __init__(self, context: Context, layer: LinkLayer, kick: Callable[[], None]) -> None:
        transport = context.fabric.transport
        self._context = context
        self._kick = kick
        self._timeout = self._least_timeout = 2 * layer.round_trip
        # It is full below 0, so that the largest frame still fits.
        self.room = layer.replay_buffer - transport.full_frame
        self._kept: deque[Frame] = deque()
        self.to_replay: deque[Frame] = deque()
        self._numbered = self._timeouts = 0
        # When the far end last asked for a replay.
        self._asked_at = 0
        self._timer = context.timer(self._on_timeout)

    def keep(self, frame: Frame) -> Frame:
        """Gives a copy to send, since the far end writes to a frame."""
        self._numbered = frame.number = self._numbered + 1
        self.room -= frame.size
        frame.sent = self._context.queue.now
        self._kept.append(frame)
        if len(self._kept) == 1:
            self._timer.set(self._context.queue.now + self._timeout)
        return replace(frame, oldest_kept=self._kept[0].number)

    def next_replay(self) -> Frame:
        self._context.counters.link_replays += 1
        return replace(self.to_replay.popleft(), oldest_kept=self._kept[0].number)

    def on_signal(self, kind: int, expected: int) -> None:
        if self._kept and self._kept[0].number < expected:
            # A fault may have made the cable slower than planned.
            # The time that a frame waited for its replay is no part of the cable's round trip.
            now = self._context.queue.now
            rtt = now - max(self._kept[0].sent, self._asked_at)
            self._timeouts = 0
            self._timeout = max(self._least_timeout, min(2 * rtt, _MAX_GROWTH * self._least_timeout))
            self._timer.set(now + self._timeout)
            self._release(expected)
        if kind == LINK_NACK and self._kept:
            self._asked_at = self._context.queue.now
            self.to_replay = self._kept.copy()
            self._timer.set(self._context.queue.now + self._timeout)
        self._kick()

    def flush(self) -> None:
        self._timeouts = 0
        self._release(self._numbered + 1)

    def _release(self, below: int) -> None:
        while self._kept and self._kept[0].number < below:
            self.room += self._kept.popleft().size
        while self.to_replay and self.to_replay[0].number < below:
            self.to_replay.popleft()
        if not self._kept:
            self._timer.clear()

    def _on_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts > _MAX_REPLAYS:
            self.flush()
        else:
            self.to_replay = self._kept.copy()
            self._timer.set(self._context.queue.now + self._timeout * self._timeouts)
        self._kick()


class RetryReceiver:
    """The receiving end: it takes frames only in order, and asks once for the first that is missing."""

    def __init__(self, context: Context, layer: LinkLayer, signal: Callable[[int, int, int], None]) -> None:
        self._clock = context.queue
        self._counters = context.counters
        self._layer = layer
        self._signal = signal
        self._timer = context.timer(self._acknowledge)
        self.start_over()

    def start_over(self) -> None:
        self._expected = 1
        self._has_asked = False
        self._unacknowledged = 0
        self._timer.clear()

    def accepts(self, frame: Frame) -> bool:
        if frame.oldest_kept > self._expected:
            self._expected = frame.oldest_kept
            self._has_asked = False
        is_whole = checksum(frame.header, frame.payload) == frame.crc
        if is_whole and frame.number == self._expected:
            self._expected = self._expected + 1
            self._has_asked = False
            if not self._unacknowledged:
                self._timer.set(self._clock.now + self._layer.round_trip // 2)
            self._unacknowledged += frame.size
            if self._unacknowledged * _ACKS_PER_BUFFER >= self._layer.replay_buffer:
                self._acknowledge()
            return True
        self._counters.crc_drops += not is_whole
        if is_whole and frame.number < self._expected:
            self._acknowledge()
        elif not self._has_asked:
            self._has_asked = True
            self._signal(LINK_NACK, 0, self._expected)
        return False

    def _acknowledge(self) -> None:
        self._unacknowledged = 0
        self._timer.clear()
        self._signal(LINK_ACK, 0, self._expected)
