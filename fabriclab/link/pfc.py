"""The receiving end of priority flow control (PFC): it pauses the sender when its buffer fills.

When the bytes that it holds of one class pass a threshold, the receiver sends a pause frame with the longest
pause that the frame can express, and repeats it before that has run out. When they have drained to a little
below the threshold it sends a pause of 0 (XON). A lost XON therefore costs only the rest of one pause.

A pause takes time to arrive, and the cable is full meanwhile. Headroom above the threshold takes those
frames. With less headroom than one RTT of the cable holds, a "lossless" class drops.

On a switch with a shared buffer the threshold is dynamic: it falls as the pool fills.
"""

from __future__ import annotations

from fabriclab.core.units import NEVER, wire_time
from fabriclab.link.buffer_pool import BufferPool
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame, SendSignal, SignalKind
from fabriclab.model.settings import LinkLayer

# A pause is counted in quanta of 512 bit times, in a field of 16 bits.
_QUANTUM_BYTES = 64
_MAX_PAUSE_QUANTA = 65_535
# The XON threshold is this many frames below the one at which a pause starts.
_XON_MARGIN_FRAMES = 2


class PfcReceiver:
    """For one class."""

    def __init__(
        self,
        context: NetworkContext,
        layer: LinkLayer,
        *,
        rate: int,
        traffic_class: int,
        send_signal: SendSignal,
    ) -> None:
        self.peak = 0
        # How often the headroom has run out.
        self.overruns = 0
        # The lowest that the XOFF threshold has been.
        self.least_threshold = layer.pause_above
        self._clock = context.queue
        self._counters = context.counters
        self._class = traffic_class
        self._send_signal = send_signal
        self._rtt_ps = layer.rtt_ps
        self._xoff_threshold = layer.pause_above
        self._xon_margin = _XON_MARGIN_FRAMES * context.network.transport.full_frame
        self._xon_threshold = max(0, layer.pause_above - self._xon_margin)
        self._headroom = layer.headroom
        self._capacity = layer.pause_above + layer.headroom
        self._pause_time = wire_time(_MAX_PAUSE_QUANTA * _QUANTUM_BYTES, rate)
        self._held = 0
        # It runs for as long as the buffer keeps the sender paused.
        self._refresh = context.timer(self._pause)
        self._is_storming = False
        self._next_storm_pause_at = 0

    def on_frame(self, frame: Frame) -> None:
        if self._is_storming and self._clock.now >= self._next_storm_pause_at:
            self._next_storm_pause_at = self._clock.now + self._rtt_ps
            self._send_xoff()

    def hold(self, size: int) -> bool:
        """False if the headroom has run out. One frame always fits."""
        held = self._held + size
        if held > self._capacity and self._held:
            self.overruns += 1
            return False
        self._held = held
        if held > self.peak:
            self.peak = held
        if held > self._xoff_threshold and self._refresh.deadline == NEVER:
            self._pause()
        return True

    def release(self, size: int) -> None:
        self._held -= size
        if self._held <= self._xon_threshold and self._refresh.deadline != NEVER:
            self._refresh.clear()
            self._capacity = self._xoff_threshold + self._headroom
            if not self._is_storming:
                self._send_xon()

    def set_threshold(self, pause_above: int, *, is_fixed: bool) -> None:
        """What it holds or has paused for keeps its room, so that a lower threshold drops nothing."""
        is_paused = self._refresh.deadline != NEVER
        capacity = max(pause_above, self._held) + self._headroom
        self._capacity = max(capacity, self._capacity) if is_paused else capacity
        self._xoff_threshold = pause_above
        self._xon_threshold = max(0, pause_above - self._xon_margin)
        self.least_threshold = min(self.least_threshold, pause_above)

    def set_storm(self, is_storming: bool) -> None:
        """A port in a storm pauses whatever reaches it, though it has room.

        A real one sends pause after pause with no gap. Here one pause with no end stands for them all, so
        that nothing ticks while the fabric stands still.
        """
        if is_storming == self._is_storming:
            return
        self._is_storming = is_storming
        self._next_storm_pause_at = 0
        if not is_storming:
            is_full = self._refresh.deadline != NEVER
            self._send_signal(SignalKind.STORM_OVER, self._class, self._pause_time if is_full else 0)

    def _pause(self) -> None:
        self._send_xoff()
        self._refresh.set(self._clock.now + self._pause_time // 2)

    def _send_xoff(self) -> None:
        """XOFF is sent here: a pause frame that stops this class at the far end."""
        self._counters.pauses += 1
        self._send_signal(SignalKind.PAUSE, self._class, NEVER if self._is_storming else self._pause_time)

    def _send_xon(self) -> None:
        self._send_signal(SignalKind.PAUSE, self._class, 0)


class DynamicPfcReceiver(PfcReceiver):
    """Its XOFF threshold is the pool's, but never below the layer's, which is reserved for the port."""

    def __init__(
        self,
        context: NetworkContext,
        layer: LinkLayer,
        *,
        rate: int,
        traffic_class: int,
        send_signal: SendSignal,
        pool: BufferPool,
    ) -> None:
        super().__init__(context, layer, rate=rate, traffic_class=traffic_class, send_signal=send_signal)
        self._reserved = layer.pause_above
        self._is_fixed = False
        self._pool = pool
        self.least_threshold = self._threshold()

    def _threshold(self) -> int:
        return self._reserved if self._is_fixed else max(self._reserved, self._pool.threshold)

    def set_threshold(self, pause_above: int, *, is_fixed: bool) -> None:
        self._reserved = pause_above
        self._is_fixed = is_fixed
        super().set_threshold(self._threshold(), is_fixed=is_fixed)

    def hold(self, size: int) -> bool:
        if self._refresh.deadline == NEVER:
            self._xoff_threshold = self._threshold()
            self.least_threshold = min(self.least_threshold, self._xoff_threshold)
            # Other ports may have pushed the threshold below what this one holds. The headroom starts from
            # where the pause is sent, and stays there while it lasts.
            self._capacity = max(self._xoff_threshold, self._held) + self._headroom
        return super().hold(size)

    def release(self, size: int) -> None:
        self._xon_threshold = max(0, self._threshold() - self._xon_margin)
        super().release(size)
