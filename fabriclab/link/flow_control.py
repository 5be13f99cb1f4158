"""Flow control on one cable, for each class: by credits, or by pause frames."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.device import Context
from fabriclab.core.frames import CONSUMED, CREDIT, PAUSE, Frame
from fabriclab.core.management import HeldBack
from fabriclab.core.settings import LinkLayer
from fabriclab.core.units import NEVER, wire_time

Signal = Callable[[int, int, int], None]

# The longest pause: 65,535 quanta of 512 bits.
_PAUSE_BYTES = 65_535 * 64
# A pause ends this many frames below where it starts.
_HYSTERESIS_FRAMES = 2
_CREDIT_REPORTS_PER_BUFFER = 8


class Brake:
    """The sending end, for one class."""

    def __init__(
        self,
        context: Context,
        layer: LinkLayer,
        channel: int,
        traffic_class: int,
        signal: Signal,
        kick: Callable[[], None],
        give_queue_up: Callable[[], None],
    ) -> None:
        transport = context.fabric.transport
        # Its class's bit while it is on, and otherwise 0.
        self.bit = 0
        self._context, self._clock, self._layer = context, context.queue, layer
        self._channel, self._class = channel, traffic_class
        self._signal, self._kick, self._give_queue_up = signal, kick, give_queue_up
        # A frame may start while this much is unaccounted for, since the largest then still fits.
        self._allowance = layer.credits - transport.full_frame if layer.credits else NEVER
        # Totals, so that a lost report is made good by the next.
        self._consumed = self._freed = 0
        self._paused_until = self._ignored_until = self._since = self._time_on = 0
        self._has_reported = False
        self._timer = context.timer(self._review)

    def charge(self, frame: Frame) -> None:
        if self._layer.credits:
            self._consumed = frame.consumed = self._consumed + frame.size
            if self._consumed - self._freed > self._allowance:
                self._update()

    def on_signal(self, kind: int, value: int) -> None:
        if kind == CREDIT:
            self._freed = max(self._freed, value)
        else:
            self._paused_until = self._clock.now + value
        self._update()
        self._kick()

    def release(self) -> None:
        """Forgets whatever the far end has said."""
        self._freed, self._paused_until = self._consumed, 0
        self._update()

    def time_on(self) -> int:
        return self._time_on + (self._clock.now - self._since if self.bit else 0)

    def _update(self) -> None:
        now, was_on = self._clock.now, self.bit
        is_told_to = now < self._paused_until or self._consumed - self._freed > self._allowance
        self.bit = (is_told_to and now >= self._ignored_until) << self._class
        if not self.bit:
            self._time_on += now - self._since if was_on else 0
            self._timer.clear()
            return
        if not was_on:
            self._since, self._has_reported = now, False
        settings = self._context.fabric.transport
        # Short of credit, it asks ever more rarely, in case frames or reports were lost.
        again = (
            now + max(2 * self._layer.round_trip, (now - self._since) // 4)
            if self._layer.credits
            else self._paused_until
        )
        report_at = NEVER if self._has_reported else self._since + settings.give_up // 4
        self._timer.set(max(now, min(again, report_at, self._since + settings.watchdog)))

    def _review(self) -> None:
        context, now, settings = self._context, self._clock.now, self._context.fabric.transport
        has_tripped = now >= self._since + settings.watchdog
        if has_tripped or (now >= self._since + settings.give_up // 4 and not self._has_reported):
            self._has_reported = True
            context.runtime.report(HeldBack(now, context.address, self._channel, has_tripped))
        if has_tripped:
            context.counters.watchdog_trips += 1
            self._ignored_until = now + settings.watchdog // 4
            self.release()
            self._give_queue_up()
        elif self._layer.credits:
            self._signal(CONSUMED, self._class, self._consumed)
        self._update()
        self._kick()


class Ingress:
    """The receiving end, for one class: what it holds of the frames that came in by this port."""

    def __init__(
        self, context: Context, layer: LinkLayer, rate: int, traffic_class: int, signal: Signal
    ) -> None:
        transport = context.fabric.transport
        self._context, self._layer = context, layer
        self._class, self._signal = traffic_class, signal
        self._held = self.peak = self._seen = self._reported = 0
        # While it is jammed, from when a frame is answered with another pause.
        self._jammed_from = NEVER
        self._resume_below = max(0, layer.pause_above - _HYSTERESIS_FRAMES * transport.full_frame)
        self._pause_time = wire_time(_PAUSE_BYTES, rate)
        self._refresh = context.timer(self._pause)

    def saw(self, consumed: int) -> None:
        """What the sender has spent and we do not hold is free, also if it was lost on the way."""
        self._seen = max(self._seen, consumed)
        if (now := self._context.queue.now) >= self._jammed_from:
            self._jammed_from = now + self._layer.round_trip
            self._context.counters.pauses += 1
            self._signal(PAUSE, self._class, self._pause_time)

    def jam(self, is_jammed: bool) -> None:
        """A port in a storm pauses whatever reaches it, though it has room."""
        if self._layer.pause_above and is_jammed != (self._jammed_from != NEVER):
            self._jammed_from = 0 if is_jammed else NEVER
            if not is_jammed and self._refresh.deadline == NEVER:
                self._signal(PAUSE, self._class, 0)

    def start_over(self) -> None:
        self._seen = self._reported = 0

    def hold(self, size: int) -> bool:
        """False if the headroom has run out. One frame always fits."""
        layer = self._layer
        if layer.pause_above and self._held and self._held + size > layer.pause_above + layer.headroom:
            return False
        self._held += size
        if self._held > self.peak:
            self.peak = self._held
        if layer.pause_above and self._held > layer.pause_above and self._refresh.deadline == NEVER:
            self._pause()
        return True

    def release(self, size: int) -> None:
        self._held -= size
        if self._layer.credits:
            if self._seen - self._held - self._reported >= self._layer.credits // _CREDIT_REPORTS_PER_BUFFER:
                self.report()
        elif self._held <= self._resume_below and self._refresh.deadline != NEVER:
            self._refresh.clear()
            self._signal(PAUSE, self._class, 0)

    def report(self) -> None:
        self._reported = max(0, self._seen - self._held)
        self._signal(CREDIT, self._class, self._reported)

    def _pause(self) -> None:
        self._context.counters.pauses += 1
        self._signal(PAUSE, self._class, self._pause_time)
        self._refresh.set(self._context.queue.now + self._pause_time // 2)
