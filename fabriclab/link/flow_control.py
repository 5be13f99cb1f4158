"""Flow control on one cable, for each class: by credits, or by pause frames."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.units import NEVER, wire_time
from fabriclab.model.device import Context
from fabriclab.model.frames import CONSUMED, CREDIT, PAUSE, STORM_OVER, Frame, LinkSignal
from fabriclab.model.management import HeldBack
from fabriclab.model.settings import LinkLayer

Signal = Callable[[int, int, int], None]

# The longest pause: 65,535 quanta of 512 bits.
_PAUSE_BYTES = 65_535 * 64
# A pause ends this many frames below where it starts.
_HYSTERESIS_FRAMES = 2
_CREDIT_REPORTS_PER_BUFFER = 8


class TxFlowControl:
    """The sending end, for one class, with its watchdog.

    The watchdog trips when the class has been held back for the whole of the detection time. From then on the
    port drops the class's frames whenever it is told to wait, which frees the ports behind it. It is restored
    once it has not been told to wait for the restoration time, so it holds for as long as a storm lasts.
    """

    def __init__(
        self,
        context: Context,
        layer: LinkLayer,
        channel: int,
        traffic_class: int,
        signal: Signal,
        kick: Callable[[], None],
    ) -> None:
        transport = context.fabric.transport
        # Its class's bit while it is on, and otherwise 0.
        self.bit = 0
        self.is_tripped = False
        self._context = context
        self._clock = context.queue
        self._layer = layer
        self._channel = channel
        self._class = traffic_class
        self._signal = signal
        self._kick = kick
        # A frame may start while this much is unaccounted for, since the largest then still fits.
        self._allowance = layer.credits - transport.full_frame if layer.credits else NEVER
        # Totals, so that a lost report is made good by the next.
        self._consumed = self._freed = 0
        self._paused_until = self._since = self._time_on = 0
        self._latest_pause_sent = 0
        self._held_until = self._next_question_at = 0
        self._has_reported = False
        self._timer = context.timer(self._review)

    def charge(self, frame: Frame) -> None:
        if self._layer.credits:
            self._consumed = frame.consumed = self._consumed + frame.size
            if self._consumed - self._freed > self._allowance:
                self._update()

    def on_signal(self, signal: LinkSignal) -> None:
        if signal.kind == CREDIT:
            self._freed = max(self._freed, signal.value)
        elif signal.sent >= self._latest_pause_sent:
            # A change of the cable's delay can let a later signal overtake an earlier one.
            self._latest_pause_sent = signal.sent
            self._paused_until = min(self._clock.now + signal.value, NEVER)
        self._update()
        self._kick()

    def release(self) -> None:
        """Forgets whatever the far end has said."""
        self._freed = self._consumed
        self._paused_until = 0
        self._update()

    def on_dropped(self) -> None:
        """Once tripped, it asks for credit only while frames keep coming, so that it can come to rest."""
        if self._layer.credits and self._clock.now >= self._next_question_at:
            self._next_question_at = self._clock.now + self._layer.round_trip
            self._signal(CONSUMED, self._class, self._consumed)

    def time_on(self) -> int:
        return self._time_on + (self._clock.now - self._since if self.bit else 0)

    def _update(self) -> None:
        now = self._clock.now
        was_on = self.bit
        settings = self._context.fabric.transport
        if now >= self._held_until + settings.watchdog_restore:
            self.is_tripped = False
        if self._consumed - self._freed > self._allowance:
            self._held_until = NEVER
        elif now < self._paused_until:
            self._held_until = self._paused_until
        else:
            self._held_until = min(self._held_until, now)
        self.bit = 1 << self._class if now < self._held_until else 0
        if not self.bit:
            self._time_on += now - self._since if was_on else 0
            self._timer.clear()
            return
        if not was_on:
            self._since = now
            self._has_reported = False
        if self.is_tripped:
            self._timer.clear()
            if self._held_until != NEVER:
                self._timer.set(self._held_until)
            return
        # Short of credit, it asks ever more rarely, in case frames or reports were lost.
        again = (
            now + max(2 * self._layer.round_trip, (now - self._since) // 4)
            if self._layer.credits
            else self._paused_until
        )
        report_at = NEVER if self._has_reported else self._since + settings.give_up // 4
        self._timer.set(max(now, min(again, report_at, self._since + settings.watchdog)))

    def _review(self) -> None:
        if not self.is_tripped:
            self._watch()
        self._update()
        self._kick()

    def _watch(self) -> None:
        context = self._context
        now = self._clock.now
        settings = self._context.fabric.transport
        self.is_tripped = now >= self._since + settings.watchdog
        if self.is_tripped or (now >= self._since + settings.give_up // 4 and not self._has_reported):
            self._has_reported = True
            context.runtime.report(HeldBack(now, context.address, self._channel, self.is_tripped))
        if self.is_tripped:
            context.counters.watchdog_trips += 1
        elif self._layer.credits:
            self._signal(CONSUMED, self._class, self._consumed)


class RxFlowControl:
    """The receiving end, for one class: what it holds of the frames that came in by this port."""

    def __init__(
        self, context: Context, layer: LinkLayer, rate: int, traffic_class: int, signal: Signal
    ) -> None:
        transport = context.fabric.transport
        self._context = context
        self._layer = layer
        self._class = traffic_class
        self._signal = signal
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
            self._signal(PAUSE, self._class, NEVER)

    def jam(self, is_jammed: bool) -> None:
        """A port in a storm pauses whatever reaches it, though it has room.

        It sends XOFF after XOFF with no gap. One pause with no end stands for them all, so that nothing
        ticks while the fabric stands still.
        """
        if self._layer.pause_above and is_jammed != (self._jammed_from != NEVER):
            self._jammed_from = 0 if is_jammed else NEVER
            if not is_jammed:
                is_full = self._refresh.deadline != NEVER
                self._signal(STORM_OVER, self._class, self._pause_time if is_full else 0)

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
            if self._jammed_from == NEVER:
                self._signal(PAUSE, self._class, 0)

    def report(self) -> None:
        self._reported = max(0, self._seen - self._held)
        self._signal(CREDIT, self._class, self._reported)

    def _pause(self) -> None:
        self._context.counters.pauses += 1
        self._signal(PAUSE, self._class, self._pause_time if self._jammed_from == NEVER else NEVER)
        self._refresh.set(self._context.queue.now + self._pause_time // 2)
