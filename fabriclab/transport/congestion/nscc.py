"""NSCC, Ultra Ethernet's sender-based control: a cwnd that is steered by ECN marks and by delay together.

    ECN echo    Queueing delay       The cwnd
    no          below the target     proportional increase, or fast increase after a cwnd with no delay
    no          above the target     fair increase
    yes         above the target     multiplicative decrease, at most once in each base RTT
    yes         below the target     stays; only the choice of paths reacts

Increases are gathered, and applied after several frames or one RTT. After heavy congestion, quick adapt sets
the cwnd to the bytes that got through. The gains have the names that they have in htsim's `UecSrc`.
"""

from __future__ import annotations

from fractions import Fraction

from fabriclab.transport.congestion.built_in import BuiltInController, Traits, register
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath

# The gains are given for a reference network, and scale with the real path's BDP.
_REFERENCE_BDP = 150_000
_REFERENCE_RTT = 12e-6
# Of the proportional increase, in frames.
_ALPHA = 4
# Of the fair increase, in frames.
_FI = 5
# Of the fast increase.
_FI_SCALE = 0.25
# Added once in each RTT, in frames.
_ETA = 0.15
# Of the multiplicative decrease, and the least share of the cwnd that one decrease leaves.
_GAMMA = 0.8
_LEAST_DECREASE_FACTOR = 0.5
# Of the moving average of the delay.
_DELAY_ALPHA = 0.0125
_TARGET_DELAY_RTTS_TRIMMED = 0.75
_TARGET_DELAY_RTTS_UNTRIMMED = 1
# The fast increase needs a delay below 1 us of the reference RTT's 12.
_FAST_INCREASE_RTT_DIVISOR = 12
# A long delay with no mark enters the average as only this share of the base RTT.
_UNMARKED_DELAY_RTTS = 0.25
_MAXWND_BDPS = 1.5
_LEAST_MAXWND_FRAMES = 4
_ADJUST_FRAMES = 8
# Quick adapt acts after a delay of this many targets, if less than this share of maxwnd got through.
_QA_THRESHOLD_TARGETS = 4
_QA_GATE = 1 / 8


@register
class Nscc(BuiltInController):
    name = "nscc"
    fallback_rank = 1
    # Without trimming the target delay is a third higher, and so are the thresholds. If every frame at
    # the target were marked, the senders' shares would even out only slowly.
    traits = Traits(steers_by_marks=True, marking_bdps_untrimmed=Fraction(4, 3))

    def __init__(self, path: NetworkPath) -> None:
        super().__init__(path)
        self._maxwnd = self._maxwnd_for(path.bdp)
        self.window = self._maxwnd
        self._scale = path.bdp / _REFERENCE_BDP
        target_rtts = _TARGET_DELAY_RTTS_TRIMMED if path.trims else _TARGET_DELAY_RTTS_UNTRIMMED
        self._target_delay = target_rtts * path.round_trip
        self._fast_increase_delay = path.round_trip / _FAST_INCREASE_RTT_DIVISOR
        self._base_rtt = path.round_trip
        self._mean_delay = 0.0
        self._decreased_at = -1.0
        # The increase that has been gathered, and the bytes acknowledged, since the last adjustment.
        self._increase = 0.0
        self._bytes_since_adjustment = 0
        self._adjusted_at = -1.0
        # The bytes in a row that were acknowledged with next to no delay.
        self._undelayed_bytes = 0
        # For quick adapt: when its period ends, and what has been acknowledged in it.
        self._period_end: float | None = None
        self._achieved_bytes = 0
        self._bytes_to_ignore = 0
        self._has_lost = False

    def _maxwnd_for(self, bdp: float) -> float:
        return max(_MAXWND_BDPS * bdp, _LEAST_MAXWND_FRAMES * self.path.frame)

    def on_ack(self, ack: Ack) -> None:
        delay = ack.delay
        self._base_rtt = ack.round_trip - delay
        # The largest cwnd follows the least RTT that this connection has seen.
        self._maxwnd = min(self._maxwnd, self._maxwnd_for(self.path.rate / 8 * self._base_rtt))
        if delay > self._target_delay and not ack.marked:
            self._average_delay(_UNMARKED_DELAY_RTTS * self._base_rtt)
        else:
            self._average_delay(delay)
        self._achieved_bytes += ack.size
        self._bytes_since_adjustment += ack.size
        is_heavy = delay > _QA_THRESHOLD_TARGETS * self._target_delay
        if self._quick_adapt(ack, is_congested=ack.marked, is_heavy=is_heavy):
            return
        if not ack.marked:
            self._grow(ack.size, delay)
        elif delay >= self._target_delay:
            self._decrease(ack.now)
        self._adjust(ack.now)

    def on_loss(self, loss: Loss) -> None:
        self._has_lost = True
        self._average_delay(self.path.round_trip)
        if not self._quick_adapt(loss, is_congested=True, is_heavy=True):
            self.window = max(self.window - loss.size, self.path.frame)

    def _average_delay(self, sample: float) -> None:
        self._mean_delay += _DELAY_ALPHA * (sample - self._mean_delay)

    def _grow(self, size: int, delay: float) -> None:
        frame = self.path.frame
        scale = self._scale
        if delay < self._fast_increase_delay:
            self._undelayed_bytes += size
        else:
            self._undelayed_bytes = 0
        if delay >= self._target_delay:
            self._increase += _FI * frame * scale * size
        elif self._undelayed_bytes > self.window:
            self.window += _FI_SCALE * scale * size
        else:
            self._increase += _ALPHA * frame * scale / _REFERENCE_RTT * size * (self._target_delay - delay)

    def _decrease(self, now: float) -> None:
        if self._mean_delay > self._target_delay and now - self._decreased_at > self._base_rtt:
            excess = self._mean_delay - self._target_delay
            self.window *= max(_LEAST_DECREASE_FACTOR, 1 - _GAMMA * excess / self._mean_delay)
            self._decreased_at = now

    def _adjust(self, now: float) -> None:
        """Applies the increase that has been gathered, if that is due, and keeps the cwnd in its limits."""
        frame = self.path.frame
        is_new_rtt = now - self._adjusted_at > self.path.round_trip
        if is_new_rtt or self._bytes_since_adjustment > _ADJUST_FRAMES * frame:
            self.window += self._increase / max(self.window, frame)
            self._increase = 0
            self._bytes_since_adjustment = 0
        if is_new_rtt:
            self.window += _ETA * frame * self._scale
            self._adjusted_at = now
        self.window = min(max(self.window, frame), self._maxwnd)

    def _quick_adapt(self, event: Ack | Loss, *, is_congested: bool, is_heavy: bool) -> bool:
        """True if the event needs no other reaction.

        That is so if quick adapt has just set the cwnd, or if the event reports congestion for a frame that
        was already in flight when it last did.
        """
        self._bytes_to_ignore -= event.size
        if self._bytes_to_ignore > 0 and is_congested:
            return True
        if self._period_end is not None and event.now <= self._period_end:
            return False
        adapts = (
            self._period_end is not None
            and (is_heavy or self._has_lost)
            and self._achieved_bytes < _QA_GATE * self._maxwnd
        )
        if adapts:
            self.window = max(self._achieved_bytes, self.path.frame)
            self._bytes_to_ignore = event.in_flight
            self._has_lost = False
            self._increase = 0
            self._bytes_since_adjustment = 0
        self._achieved_bytes = 0
        self._period_end = event.now + self._base_rtt + self._target_delay
        return adapts
