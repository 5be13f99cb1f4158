"""Holds one connection to what its congestion controller allows: a window, a rate, a receiver's credit."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.units import NEVER, SECOND
from fabriclab.model.device import Context
from fabriclab.model.frames import Frame
from fabriclab.model.settings import TransportSettings
from fabriclab.transport.congestion.choice import make_controller, traits_of
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath
from fabriclab.transport.header import FULL, MARKED

# Whatever a controller says, so that a connection always ends.
_LEAST_RATE = 10**6


class Throttle:
    def __init__(
        self, context: Context, settings: TransportSettings, rate: int, wake: Callable[[], None]
    ) -> None:
        self._clock = context.queue
        self._frame = settings.full_frame
        self._controller = make_controller(
            settings.congestion,
            NetworkPath(rate, settings.rtt_ps / SECOND, self._frame, settings.path.trims),
        )
        self._path = settings.path
        self._quickest = NEVER
        self._pacer = context.timer(wake)
        self._next_at = self._in_flight = self._newly_arrived = 0
        # Totals for credit: what waits, was sent, was asked for, was granted, and may be sent on trust.
        self._backlog = self._spent = self._asked = self._granted = self._on_trust = 0
        self._is_trusted = False
        self._needs_credit = traits_of(settings.congestion).needs_credit

    @property
    def lacks_credit(self) -> bool:
        return self._needs_credit and self._wanted > self._granted

    @property
    def _wanted(self) -> int:
        return max(0, self._spent + self._backlog - self._on_trust)

    def ask(self) -> int:
        """The credit to ask for in a frame that is about to leave."""
        if self._needs_credit:
            self._asked = self._wanted
        return self._asked

    def must_ask(self) -> bool:
        """Whether it is out of credit, with none on its way."""
        return self.lacks_credit and self._asked <= self._granted <= self._spent - self._on_trust

    def expect(self, size: int) -> None:
        if not (self._backlog or self._in_flight):
            # A connection that was idle may again send one window before any credit has come.
            self._on_trust = self._spent - self._granted + int(min(self._controller.window, 2**40))
            self._is_trusted = True
        self._backlog += size

    def allows(self) -> bool:
        if self._in_flight and not self._in_flight + self._frame <= self._controller.window:
            return False
        if self._needs_credit and self._spent >= self._granted + self._on_trust:
            return False
        if self._clock.now < self._next_at:
            self._pacer.set(self._next_at)
            return False
        return True

    def spend(self, size: int) -> bool:
        """True if nothing more can be sent until this frame is acknowledged."""
        self._in_flight += size
        self._backlog -= size
        self._spent += size
        if self._controller.rate is not None:
            self._next_at = self._clock.now + int(size * 8 * SECOND / max(_LEAST_RATE, self._controller.rate))
        return self._in_flight + self._frame > self._controller.window

    def arrived(self, size: int, was_taken_for_lost: bool) -> None:
        if was_taken_for_lost:
            self._backlog -= size
        else:
            self._in_flight -= size
            self._newly_arrived += size

    def on_ack(self, frame: Frame, flags: int, answered: int, granted: int) -> None:
        """`answered` is when the frame that it answers was sent, or 0 if it answers none."""
        if granted > self._granted:
            self._end_trust()
            self._granted = granted
        if not answered:
            return
        now = self._clock.now
        if flags & FULL:
            self._quickest = min(self._quickest, now - answered)
        # Samples alone would mislead a connection that starts behind a queue, and it would take the most.
        least = min(self._quickest, self._idle_rtt(frame.switches + 1))
        size = self._newly_arrived
        self._newly_arrived = 0
        times = (now - answered) / SECOND, max(0, now - answered - least) / SECOND
        self._controller.on_ack(
            Ack(now / SECOND, size, *times, bool(flags & MARKED), frame.hops or (), self._in_flight)
        )

    def _idle_rtt(self, cables: int) -> int:
        """A detour has more cables than the planned path."""
        return self._path.rtt_ps * max(cables, self._path.cables) // self._path.cables

    def _end_trust(self) -> None:
        """Once the receiver has spoken, only its credit counts."""
        if self._is_trusted:
            self._is_trusted = False
            self._on_trust = min(self._on_trust, self._spent - self._granted)

    def lost(self, size: int, sent: int, how: str) -> None:
        self._end_trust()
        self._in_flight -= size
        self._backlog += size
        self._controller.on_loss(
            Loss(self._clock.now / SECOND, size, sent / SECOND, how == "trimmed", self._in_flight)
        )

    def timed_out(self) -> None:
        self._controller.on_timeout(self._clock.now / SECOND)
