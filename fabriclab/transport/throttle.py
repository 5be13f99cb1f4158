"""Holds one connection to what its congestion controller allows: a cwnd, a rate, or a receiver's credit."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.units import NEVER, SECOND
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import Frame
from fabriclab.transport.congestion.choice import make_controller, traits_of
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath
from fabriclab.transport.congestion.rccc import SenderCredit
from fabriclab.transport.connection import Connection
from fabriclab.transport.header import FULL, MARKED

# Frames are never paced more slowly than this, whatever a controller says, so that a connection always ends.
_LEAST_RATE = 10**6
# A controller's rate may near the line rate without ever reaching it.
_NEARLY_ALL = 0.9


class Throttle:
    """All sizes here are bytes on the wire."""

    def __init__(self, context: NetworkContext, connection: Connection, wake: Callable[[], None]) -> None:
        """`wake` is called when a frame that pacing has held back may leave."""
        settings = connection.settings
        self.credit = SenderCredit() if traits_of(settings.congestion).needs_credit else None
        self._clock = context.queue
        self._full_frame = settings.full_frame
        self._path = settings.path
        self._line_rate = connection.rate
        path = NetworkPath(
            rate=connection.rate,
            round_trip=settings.rtt_ps / SECOND,
            frame=settings.full_frame,
            trims=settings.path.trims,
        )
        self._controller = make_controller(settings.congestion, path, settings.constants)
        self._pacer = context.timer(wake)
        self._next_send_at = 0
        self._in_flight = 0
        # What has been acknowledged since the controller was last told.
        self._newly_acknowledged = 0
        self._least_rtt = NEVER

    @property
    def is_below_line_rate(self) -> bool:
        rate = self._controller.rate
        return rate is not None and rate < _NEARLY_ALL * self._line_rate

    def on_queued(self, size: int) -> None:
        if self.credit:
            self.credit.on_queued(size, in_flight=self._in_flight, cwnd=self._controller.window)

    def allows(self) -> bool:
        """Whether a frame may leave now. If only pacing forbids it, the sender will be woken."""
        if self._in_flight and self._in_flight + self._full_frame > self._controller.window:
            return False
        if self.credit and self.credit.is_spent:
            return False
        if self._clock.now < self._next_send_at:
            self._pacer.set(self._next_send_at)
            return False
        return True

    def on_sent(self, size: int) -> bool:
        """True if the cwnd has no room for another frame."""
        self._in_flight += size
        if self.credit:
            self.credit.on_sent(size)
        rate = self._controller.rate
        if rate is not None:
            self._next_send_at = self._clock.now + int(size * 8 * SECOND / max(_LEAST_RATE, rate))
        return self._in_flight + self._full_frame > self._controller.window

    def on_acknowledged(self, size: int, was_taken_for_lost: bool) -> None:
        """Called for each segment of an acknowledgement, before `on_ack`."""
        if not was_taken_for_lost:
            self._in_flight -= size
            self._newly_acknowledged += size
        elif self.credit:
            self.credit.on_resend_cancelled(size)

    def on_ack(self, frame: Frame, flags: int, answered: int, granted: int) -> None:
        """`answered` is when the frame that it answers was sent, or 0 if it answers none."""
        if self.credit:
            self.credit.on_granted(granted)
        if not answered:
            return
        now = self._clock.now
        rtt_ps = now - answered
        if flags & FULL and rtt_ps < self._least_rtt:
            self._least_rtt = rtt_ps
        # By its samples alone, a connection that starts behind a queue would take that queue for part of
        # its base RTT, and so take more than its share.
        base_rtt = min(self._least_rtt, self._idle_rtt(cables=frame.switches + 1))
        ack = Ack(
            now=now / SECOND,
            size=self._newly_acknowledged,
            round_trip=rtt_ps / SECOND,
            delay=max(0, rtt_ps - base_rtt) / SECOND,
            marked=bool(flags & MARKED),
            hops=frame.hops or (),
            in_flight=self._in_flight,
        )
        self._newly_acknowledged = 0
        self._controller.on_ack(ack)

    def _idle_rtt(self, cables: int) -> int:
        """The planned path's RTT, scaled up for a detour that has more cables."""
        path = self._path
        return path.rtt_ps if cables <= path.cables else path.rtt_ps * cables // path.cables

    def on_loss(self, size: int, sent: int, *, trimmed: bool) -> None:
        self._in_flight -= size
        if self.credit:
            self.credit.on_loss(size)
        loss = Loss(
            now=self._clock.now / SECOND,
            size=size,
            sent=sent / SECOND,
            trimmed=trimmed,
            in_flight=self._in_flight,
        )
        self._controller.on_loss(loss)

    def on_timeout(self) -> None:
        self._controller.on_timeout(self._clock.now / SECOND)
