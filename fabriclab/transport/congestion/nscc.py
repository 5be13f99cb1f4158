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

from collections.abc import Mapping
from fractions import Fraction
from typing import ClassVar

from fabriclab.transport.congestion.built_in import NONE_GIVEN, BuiltInController, Given, Traits, register
from fabriclab.transport.congestion.constants import Constant, Count, Number, Time
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath

# The gains are given for a reference network, and scale with the real path's BDP.
_REFERENCE_BDP = 150_000
_REFERENCE_RTT = 12e-6
# The least share of the cwnd that one decrease leaves.
_LEAST_DECREASE_FACTOR = 0.5
# The default of `target_qdelay` on a path that does not trim.
_TARGET_DELAY_RTTS_UNTRIMMED = 1
# The fast increase needs a delay below 1 us of the reference RTT's 12.
_FAST_INCREASE_RTT_DIVISOR = 12
# A long delay with no mark enters the average as only this share of the base RTT.
_UNMARKED_DELAY_RTTS = 0.25
_LEAST_MAXWND_FRAMES = 4
_ADJUST_FRAMES = 8


@register
class Nscc(BuiltInController):
    name = "nscc"
    fallback_rank = 1
    # Without trimming the target delay is a third higher, and so are the thresholds. If every frame at
    # the target were marked, the senders' shares would even out only slowly.
    traits = Traits(steers_by_marks=True, marking_bdps_untrimmed=Fraction(4, 3))
    constants: ClassVar[Mapping[str, Constant]] = {
        "target_qdelay": Time(0.75, help="The queueing delay that it aims at."),
        "alpha": Number(4, least=0, most=1000, help="The gain of the proportional increase, in frames."),
        "fi": Number(5, least=0, most=1000, help="The gain of the fair increase, in frames."),
        "fi_scale": Number(0.25, least=0, most=100, help="The gain of the fast increase."),
        "eta": Number(0.15, least=0, most=100, help="The frames that are added once in each RTT."),
        "gamma": Number(0.8, least=0, most=1, help="The gain of the multiplicative decrease."),
        "delay_alpha": Number(0.0125, least=0.0001, most=1, help="The gain of the delay's moving average."),
        "maxwnd": Number(1.5, least=0.01, most=100, help="The first and largest cwnd, in BDPs."),
        "qa_threshold": Number(4, least=1, most=1000, help="The delay that starts quick adapt, in targets."),
        "qa_gate": Count(3, least=0, most=30, help="Quick adapt needs under maxwnd / 2^qa_gate delivered."),
    }

    def __init__(self, path: NetworkPath, given: Given = NONE_GIVEN) -> None:
        super().__init__(path, given)
        self._alpha = self.constant("alpha")
        self._fi = self.constant("fi")
        self._fi_scale = self.constant("fi_scale")
        self._eta = self.constant("eta")
        self._gamma = self.constant("gamma")
        self._delay_alpha = self.constant("delay_alpha")
        self._maxwnd_bdps = self.constant("maxwnd")
        self._qa_threshold = self.constant("qa_threshold")
        self._qa_share = 1 / 2 ** self.constant("qa_gate")
        self._maxwnd = self._maxwnd_for(path.bdp)
        self.window = self._maxwnd
        self._scale = path.bdp / _REFERENCE_BDP
        usual_target = None if path.trims else _TARGET_DELAY_RTTS_UNTRIMMED
        self._target_delay = self.constant("target_qdelay", default=usual_target)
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
        return max(self._maxwnd_bdps * bdp, _LEAST_MAXWND_FRAMES * self.path.frame)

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
        is_heavy = delay > self._qa_threshold * self._target_delay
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
        self._mean_delay += self._delay_alpha * (sample - self._mean_delay)

    def _grow(self, size: int, delay: float) -> None:
        frame = self.path.frame
        scale = self._scale
        if delay < self._fast_increase_delay:
            self._undelayed_bytes += size
        else:
            self._undelayed_bytes = 0
        if delay >= self._target_delay:
            self._increase += self._fi * frame * scale * size
        elif self._undelayed_bytes > self.window:
            self.window += self._fi_scale * scale * size
        else:
            gain = self._alpha * frame * scale / _REFERENCE_RTT
            self._increase += gain * size * (self._target_delay - delay)

    def _decrease(self, now: float) -> None:
        if self._mean_delay > self._target_delay and now - self._decreased_at > self._base_rtt:
            excess = self._mean_delay - self._target_delay
            self.window *= max(_LEAST_DECREASE_FACTOR, 1 - self._gamma * excess / self._mean_delay)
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
            self.window += self._eta * frame * self._scale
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
            and self._achieved_bytes < self._qa_share * self._maxwnd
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
