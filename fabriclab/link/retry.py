"""Link-level retry (LLR): a cable makes good its own losses, so that the transport never sees them.

The sender numbers each frame and keeps it in a replay buffer. The receiver takes frames only in order, and
acknowledges cumulatively, so a lost ACK is covered by the next. On a gap or a bad CRC it sends one NACK, and
discards everything until the frame that it expects has come. The sender then replays the whole buffer
(go-back-N). An error thus costs one RTT of the cable, and not one of the whole path. A replay timer covers a
lost last frame or a lost NACK.

The buffer is finite, and a sender whose buffer is full stops. So one that holds less than an RTT of the cable
slows the link.

Retry must not hold frames for ever on a dead cable. After several timeouts in a row, or when the link goes
down, the sender flushes its buffer and leaves those frames to the transport. Each frame names the oldest one
that its sender still keeps, by which the receiver knows to stop waiting for those that were flushed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import CONTROL_CLASS, Frame, SendSignal, SignalKind, checksum
from fabriclab.model.settings import LinkLayer

# The timeouts in a row after which the buffer is flushed.
_MAX_REPLAYS = 8
_TIMEOUT_RTTS = 2
# A fault may make the cable slower than planned. The timeout follows that, up to this factor.
_MAX_TIMEOUT_GROWTH = 64
_ACKS_PER_BUFFER = 6


class RetrySender:
    def __init__(self, context: NetworkContext, layer: LinkLayer, kick: Callable[[], None]) -> None:
        # The buffer counts as full while this is below 0, so that the largest frame still fits.
        self.room = layer.replay_buffer - context.network.transport.full_frame
        self.to_replay: deque[Frame] = deque()
        self._clock = context.queue
        self._counters = context.counters
        self._kick = kick
        self._buffer: deque[Frame] = deque()
        self._last_sequence = 0
        self._least_timeout = _TIMEOUT_RTTS * layer.rtt_ps
        self._timeout = self._least_timeout
        self._timeouts_in_a_row = 0
        self._last_nack_at = 0
        self._replay_timer = context.timer(self._on_timeout)

    @property
    def keeps_frames(self) -> bool:
        return bool(self._buffer)

    def keep(self, frame: Frame) -> Frame:
        """Puts a new frame in the buffer, and gives a copy to send, since the far end writes to a frame."""
        self._last_sequence += 1
        frame.llr_sequence = self._last_sequence
        frame.sent = self._clock.now
        self.room -= frame.size
        if not self._buffer:
            self._replay_timer.set(self._clock.now + self._timeout)
        self._buffer.append(frame)
        return replace(frame, llr_oldest=self._buffer[0].llr_sequence)

    def next_replay(self) -> Frame:
        self._counters.link_replays += 1
        return replace(self.to_replay.popleft(), llr_oldest=self._buffer[0].llr_sequence)

    def on_ack(self, expected: int) -> None:
        self._take_acknowledged(expected)
        self._kick()

    def on_nack(self, expected: int) -> None:
        self._take_acknowledged(expected)
        if self._buffer:
            self._last_nack_at = self._clock.now
            self._start_replay(self._timeout)
        self._kick()

    def flush(self) -> None:
        self._timeouts_in_a_row = 0
        self._release(below=self._last_sequence + 1)

    def _take_acknowledged(self, expected: int) -> None:
        if not self._buffer or self._buffer[0].llr_sequence >= expected:
            return
        now = self._clock.now
        # The time for which a frame waited for its replay is no part of the cable's RTT.
        rtt_ps = now - max(self._buffer[0].sent, self._last_nack_at)
        longest = _MAX_TIMEOUT_GROWTH * self._least_timeout
        self._timeout = max(self._least_timeout, min(_TIMEOUT_RTTS * rtt_ps, longest))
        self._timeouts_in_a_row = 0
        self._replay_timer.set(now + self._timeout)
        self._release(below=expected)

    def _release(self, below: int) -> None:
        while self._buffer and self._buffer[0].llr_sequence < below:
            self.room += self._buffer.popleft().size
        while self.to_replay and self.to_replay[0].llr_sequence < below:
            self.to_replay.popleft()
        if not self._buffer:
            self._replay_timer.clear()

    def _start_replay(self, timeout: int) -> None:
        self.to_replay = self._buffer.copy()
        self._replay_timer.set(self._clock.now + timeout)

    def _on_timeout(self) -> None:
        self._timeouts_in_a_row += 1
        if self._timeouts_in_a_row > _MAX_REPLAYS:
            self.flush()
        else:
            self._start_replay(self._timeout * self._timeouts_in_a_row)
        self._kick()


class RetryReceiver:
    def __init__(self, context: NetworkContext, layer: LinkLayer, send_signal: SendSignal) -> None:
        self._clock = context.queue
        self._counters = context.counters
        self._layer = layer
        self._send_signal = send_signal
        self._ack_timer = context.timer(self._acknowledge)
        self.start_over()

    def start_over(self) -> None:
        """Called when the sender has died or restarted, and so numbers its frames from 1 again."""
        self._expected = 1
        self._has_nacked = False
        self._unacknowledged_bytes = 0
        self._ack_timer.clear()

    def accepts(self, frame: Frame) -> bool:
        if frame.llr_oldest > self._expected:
            self._expected = frame.llr_oldest
            self._has_nacked = False
        if checksum(frame.header, frame.payload) != frame.crc:
            self._counters.crc_drops += 1
            self._nack_once()
            return False
        if frame.llr_sequence > self._expected:
            self._nack_once()
            return False
        if frame.llr_sequence < self._expected:
            # The sender is replaying what has arrived, so it has missed an ACK.
            self._acknowledge()
            return False
        self._expected += 1
        self._has_nacked = False
        if not self._unacknowledged_bytes:
            self._ack_timer.set(self._clock.now + self._layer.rtt_ps // 2)
        self._unacknowledged_bytes += frame.size
        if self._unacknowledged_bytes * _ACKS_PER_BUFFER >= self._layer.replay_buffer:
            self._acknowledge()
        return True

    def _nack_once(self) -> None:
        if not self._has_nacked:
            self._has_nacked = True
            self._send_signal(SignalKind.LLR_NACK, CONTROL_CLASS, self._expected)

    def _acknowledge(self) -> None:
        self._unacknowledged_bytes = 0
        self._ack_timer.clear()
        self._send_signal(SignalKind.LLR_ACK, CONTROL_CLASS, self._expected)
