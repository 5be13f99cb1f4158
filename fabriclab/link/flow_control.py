"""Flow control on one cable: the sending end, which obeys pauses and credits alike, and its watchdog.

A lossless link drops nothing for want of room. Its receiving end counts the bytes that came in by that port
and are still in the device, and stops the sender before they exceed its buffer: by pause frames (see `pfc`)
or by withholding credit (see `credits`). Each class is counted and stopped by itself, so acknowledgements
pass a link whose data stands still.

The price is that waiting spreads. A stopped port fills its own switch, which stops the ports behind it, with
flows that never meet the congestion. Where such waits form a cycle they are a deadlock
(`switchd.virtual_lanes` avoids those that routes would cause), and a receiver that pauses for ever is a
storm.

The watchdog breaks both. It trips when a class has been held back for the whole of the detection time. From
then on the port drops the class's frames whenever it is told to wait, which frees the ports behind it. It is
restored once it has not been told to wait for the restoration time, so it holds for as long as a storm lasts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from fabriclab.core.units import NEVER
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame, SendSignal, SignalKind, class_bit
from fabriclab.model.management import HeldBack
from fabriclab.model.settings import LinkLayer

# The manager is told of a class that has been held back for `give_up` divided by this.
_REPORT_DIVISOR = 4
# A sender that is out of credit asks for it after this many RTTs of the cable, or after the time that it has
# waited divided by this, whichever is longer.
_QUERY_RTTS = 2
_QUERY_DIVISOR = 4


class RxFlowControl(Protocol):
    """The receiving end, for one class. It counts what the device holds of the frames from this port."""

    # The most that it has held, in bytes.
    peak: int

    def on_frame(self, frame: Frame) -> None:
        """Called for each frame that arrives, whether or not it is then queued."""

    def hold(self, size: int) -> bool:
        """Called when a frame is to be queued. False if there is no room for it."""

    def release(self, size: int) -> None:
        """Called when a frame leaves its queue."""


class TxFlowControl:
    """The sending end, for one class."""

    def __init__(
        self,
        context: NetworkContext,
        layer: LinkLayer,
        *,
        channel: int,
        traffic_class: int,
        send_signal: SendSignal,
        kick: Callable[[], None],
    ) -> None:
        # The `class_bit` of its class while that is held back, and otherwise 0.
        self.held_bit = 0
        self.is_tripped = False
        self._context = context
        self._clock = context.queue
        self._transport = context.network.transport
        self._layer = layer
        self._channel = channel
        self._class = traffic_class
        self._send_signal = send_signal
        self._kick = kick
        # For credits: the totals CC and CF. A frame may start while their difference is within the
        # allowance, since the largest frame then still fits.
        self._consumed = 0
        self._freed = 0
        self._allowance = layer.credits - self._transport.full_frame if layer.credits else NEVER
        self._next_query_at = 0
        # For PFC.
        self._paused_until = 0
        self._latest_pause_sent = 0
        # The latest spell of being held back, and the length of all that have ended.
        self._held_since = 0
        self._held_until = 0
        self._time_held = 0
        self._has_reported = False
        self._timer = context.timer(self._on_timer)

    def charge(self, frame: Frame) -> None:
        """Spends credit on a frame that is about to leave."""
        self._consumed += frame.size
        frame.consumed = self._consumed
        if self._consumed - self._freed > self._allowance:
            self._update()

    def on_credit(self, freed: int) -> None:
        self._freed = max(self._freed, freed)
        self._update()
        self._kick()

    def on_pause(self, duration: int, sent: int) -> None:
        """A duration of 0 ends the pause."""
        # A change of the cable's delay can let a later pause frame overtake an earlier one.
        if sent >= self._latest_pause_sent:
            self._latest_pause_sent = sent
            self._paused_until = min(self._clock.now + duration, NEVER)
        self._update()
        self._kick()

    def reset(self) -> None:
        """Forgets whatever the far end has said."""
        self._freed = self._consumed
        self._paused_until = 0
        self._update()

    def on_dropped(self) -> None:
        """A tripped port asks for credit only while frames keep coming, so that it can come to rest."""
        if self._layer.credits and self._clock.now >= self._next_query_at:
            self._next_query_at = self._clock.now + self._layer.rtt_ps
            self._query_credit()

    def time_held(self) -> int:
        ongoing = self._clock.now - self._held_since if self.held_bit else 0
        return self._time_held + ongoing

    def _query_credit(self) -> None:
        self._send_signal(SignalKind.CONSUMED, self._class, self._consumed)

    def _update(self) -> None:
        """Works out whether the class is held back, and when to look again."""
        now = self._clock.now
        if now >= self._held_until + self._transport.watchdog_restore:
            self.is_tripped = False
        if self._consumed - self._freed > self._allowance:
            self._held_until = NEVER
        elif now < self._paused_until:
            self._held_until = self._paused_until
        else:
            self._held_until = min(self._held_until, now)
        if now >= self._held_until:
            if self.held_bit:
                self._time_held += now - self._held_since
            self.held_bit = 0
            self._timer.clear()
            return
        if not self.held_bit:
            self.held_bit = class_bit(self._class)
            self._held_since = now
            self._has_reported = False
        self._set_timer(now)

    def _set_timer(self, now: int) -> None:
        if self.is_tripped:
            self._timer.clear()
            if self._held_until != NEVER:
                self._timer.set(self._held_until)
            return
        if self._layer.credits:
            # Frames or reports may have been lost, so it asks for its credit, ever more rarely.
            due = now + max(_QUERY_RTTS * self._layer.rtt_ps, (now - self._held_since) // _QUERY_DIVISOR)
        else:
            due = self._paused_until
        self._timer.set(max(now, min(due, self._report_at(), self._trip_at())))

    def _report_at(self) -> int:
        if self._has_reported:
            return NEVER
        return self._held_since + self._transport.give_up // _REPORT_DIVISOR

    def _trip_at(self) -> int:
        return self._held_since + self._transport.watchdog

    def _on_timer(self) -> None:
        if not self.is_tripped:
            self._run_watchdog()
        self._update()
        self._kick()

    def _run_watchdog(self) -> None:
        context = self._context
        now = self._clock.now
        self.is_tripped = now >= self._trip_at()
        if self.is_tripped or now >= self._report_at():
            self._has_reported = True
            context.runtime.report(HeldBack(now, context.address, self._channel, self.is_tripped))
        if self.is_tripped:
            context.counters.watchdog_trips += 1
        elif self._layer.credits:
            self._query_credit()
