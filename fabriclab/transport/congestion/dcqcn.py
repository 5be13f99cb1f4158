"""DCQCN: a rate that is cut on ECN marks, and climbs back towards where it was.

The sender keeps a current rate Rc (`rate`), a target rate Rt, and alpha, a moving share of the intervals that
brought a mark. A mark cuts Rc by alpha / 2. Each increase interval then moves Rc half way to Rt: for F steps
with Rt unchanged (fast recovery), for F more with Rt raised by Rai (additive increase), and from then on with
Rt raised by Rhai (hyper increase).

Published settings are for 25 to 40 Gb/s, and take milliseconds to settle. The default intervals are in RTTs
and the steps in shares of the line rate, so that one set of figures serves every fabric. Marks come back on
acknowledgements, and not in congestion notification packets (CNPs) of their own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import ClassVar

from fabriclab.transport.congestion.built_in import NONE_GIVEN, BuiltInController, Given, Traits, register
from fabriclab.transport.congestion.constants import Constant, Count, Number, Rate, Time
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath

# Halving the distance never quite reaches the line rate, so increases stop at this share of it.
_RECOVERED = 0.999


@register
class Dcqcn(BuiltInController):
    name = "dcqcn"
    fallback_rank = 3
    # One mark can halve the rate, so DCQCN is run with far deeper thresholds than a window's controller.
    traits = Traits(
        steers_by_marks=True, marking_bdps_trimmed=Fraction(5), marking_bdps_untrimmed=Fraction(5)
    )
    constants: ClassVar[Mapping[str, Constant]] = {
        "g": Number(1 / 16, least=1 / 4096, most=1, help="The gain of alpha's moving average."),
        "f": Count(5, least=1, most=1000, help="The steps of fast recovery, and then of additive increase."),
        "rai": Rate(0.01, help="The additive step."),
        "rhai": Rate(0.05, help="The hyper step."),
        "rmin": Rate(0.0025, help="The least rate."),
        "alpha_interval": Time(3, help="Between two updates of alpha."),
        "decrease_interval": Time(3, help="The least time between two cuts."),
        "increase_interval": Time(3, help="Between two steps up."),
    }

    rate: float

    def __init__(self, path: NetworkPath, given: Given = NONE_GIVEN) -> None:
        super().__init__(path, given)
        self._g = self.constant("g")
        self._f = self.constant("f")
        self._rai = self.constant("rai")
        self._rhai = self.constant("rhai")
        self._rmin = min(self.constant("rmin"), path.rate)
        self._alpha_interval = self.constant("alpha_interval")
        self._decrease_interval = self.constant("decrease_interval")
        self._increase_interval = self.constant("increase_interval")
        self.window = math.inf
        self.rate = float(path.rate)
        self._target_rate = float(path.rate)
        self._alpha = 1.0
        # The increases since the last cut.
        self._stage = 0
        # Whether the current alpha interval has brought a mark.
        self._was_marked = False
        # A mark inside the decrease interval is kept, and acted on when that interval ends.
        self._is_cut_due = False
        self._cut_at = -math.inf
        self._alpha_updated_at = -math.inf
        self._increased_at = -math.inf

    def on_ack(self, ack: Ack) -> None:
        self._run_timers(ack.now)
        if ack.marked:
            self._cut(ack.now)

    def on_loss(self, loss: Loss) -> None:
        if loss.trimmed:
            self._run_timers(loss.now)
            self._cut(loss.now)

    @property
    def _next_cut_at(self) -> float:
        return self._cut_at + self._decrease_interval

    def _cut(self, now: float) -> None:
        self._was_marked = True
        self._is_cut_due = now < self._next_cut_at
        if self._is_cut_due:
            return
        if self._cut_at == -math.inf:
            self._alpha_updated_at = now
        # As in NICs, cuts with no increase between them leave Rt where the first of them set it.
        if self._stage:
            self._target_rate = self.rate
        self.rate = max(self._rmin, self.rate * (1 - self._alpha / 2))
        self._cut_at = now
        self._increased_at = now
        self._stage = 0

    def _run_timers(self, now: float) -> None:
        """DCQCN's timers are worked out when they matter, so nothing ticks while the connection is idle."""
        if self._cut_at == -math.inf:
            return
        if self._is_cut_due and now >= self._next_cut_at:
            self._cut(self._next_cut_at)
        self._update_alpha(now)
        self._increase_rate(now)

    def _update_alpha(self, now: float) -> None:
        intervals = int((now - self._alpha_updated_at) / self._alpha_interval)
        if not intervals:
            return
        self._alpha *= 1 - self._g
        # Only the first of the intervals that have passed can have brought a mark.
        if self._was_marked:
            self._alpha += self._g
        self._alpha *= (1 - self._g) ** (intervals - 1)
        self._alpha_updated_at += intervals * self._alpha_interval
        self._was_marked = False

    def _increase_rate(self, now: float) -> None:
        line_rate = self.path.rate
        interval = self._increase_interval
        while now - self._increased_at > interval and self.rate < _RECOVERED * line_rate:
            self._increased_at += interval
            self._stage += 1
            if self._stage > self._f:
                step = self._rhai if self._stage > 2 * self._f else self._rai
                self._target_rate = min(line_rate, self._target_rate + step)
            self.rate = (self.rate + self._target_rate) / 2
