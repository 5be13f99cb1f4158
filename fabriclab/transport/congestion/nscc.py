"""Ultra Ethernet's sender-based control: a window, steered by ECN marks and by delay together."""

from __future__ import annotations

from fabriclab.transport.congestion.controller import Ack, CongestionController, Loss, NetworkPath

# The gains are given for this path, and scale with the real one.
_REFERENCE_BDP = 150_000
_REFERENCE_ROUND_TRIP = 12e-6
_DELAY_GAIN = 0.0125
_LARGEST_WINDOW_BDPS = 1.5
_FRAMES_PER_ADJUSTMENT = 8


class Nscc(CongestionController):
    def __init__(self, path: NetworkPath) -> None:
        super().__init__(path)
        self._largest = self.window = max(_LARGEST_WINDOW_BDPS * path.bdp, 4 * path.frame)
        self._scale = path.bdp / _REFERENCE_BDP
        self._target = (0.75 if path.trims else 1) * path.round_trip
        # Where the rule says 1 us of a 12 us round trip.
        self._next_to_no_delay = path.round_trip / 12
        self._base = path.round_trip
        self._mean_delay = self._increase = 0.0
        self._decreased_at = self._adjusted_at = -1.0
        self._since_adjustment = self._undelayed = 0
        self._period_end: float | None = None
        self._achieved = self._to_ignore = 0
        self._has_lost = False

    def on_ack(self, ack: Ack) -> None:
        delay = ack.delay
        self._base = ack.round_trip - ack.delay
        # The largest window follows the least round trip that this connection has seen.
        least_bdp = self.path.rate / 8 * self._base
        self._largest = min(self._largest, max(_LARGEST_WINDOW_BDPS * least_bdp, 4 * self.path.frame))
        sample = self._base / 4 if delay > self._target and not ack.marked else delay
        self._mean_delay += _DELAY_GAIN * (sample - self._mean_delay)
        self._achieved += ack.size
        self._since_adjustment += ack.size
        if self._adapts(ack.now, ack.size, ack.in_flight, ack.marked, delay > 4 * self._target):
            return
        if not ack.marked:
            self._grow(ack.size, delay)
        elif (
            delay >= self._target
            and self._mean_delay > self._target
            and ack.now - self._decreased_at > self._base
        ):
            self.window *= max(0.5, 1 - 0.8 * (self._mean_delay - self._target) / self._mean_delay)
            self._decreased_at = ack.now
        self._adjust(ack.now)

    def _grow(self, size: int, delay: float) -> None:
        frame = self.path.frame
        scale = self._scale
        self._undelayed = self._undelayed + size if delay < self._next_to_no_delay else 0
        if delay >= self._target:
            self._increase += 5 * frame * scale * size
        elif self._undelayed > self.window:
            self.window += 0.25 * scale * size
        else:
            self._increase += 4 * frame * scale / _REFERENCE_ROUND_TRIP * size * (self._target - delay)

    def _adjust(self, now: float) -> None:
        frame = self.path.frame
        is_due = now - self._adjusted_at > self.path.round_trip
        if is_due or self._since_adjustment > _FRAMES_PER_ADJUSTMENT * frame:
            self.window += self._increase / max(self.window, frame)
            self._increase = self._since_adjustment = 0
        if is_due:
            self.window += 0.15 * frame * self._scale
            self._adjusted_at = now
        self.window = min(max(self.window, frame), self._largest)

    def on_loss(self, loss: Loss) -> None:
        self._has_lost = True
        self._mean_delay += _DELAY_GAIN * (self.path.round_trip - self._mean_delay)
        if not self._adapts(loss.now, loss.size, loss.in_flight, True, True):
            self.window = max(self.window - loss.size, self.path.frame)

    def _adapts(self, now: float, size: int, in_flight: int, is_bad_news: bool, is_heavy: bool) -> bool:
        """Quick adapt: after heavy congestion the window is what got through, and old news is ignored."""
        self._to_ignore -= size
        if self._to_ignore > 0 and is_bad_news:
            return True
        if self._period_end is not None and now <= self._period_end:
            return False
        is_heavy |= self._has_lost
        adapts = self._period_end is not None and is_heavy and self._achieved < self._largest / 8
        if adapts:
            self.window = max(self._achieved, self.path.frame)
            self._to_ignore = in_flight
            self._has_lost = False
            self._increase = self._since_adjustment = 0
        self._achieved = 0
        self._period_end = now + self._base + self._target
        return adapts
