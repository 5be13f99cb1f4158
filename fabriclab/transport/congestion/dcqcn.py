"""DCQCN: a rate that is cut on ECN marks, and climbs back towards where it was.

Published settings are for 25 to 40 Gb/s, and take milliseconds to settle. Here the intervals are in round
trips and the steps in shares of the line rate, so that one set of figures serves every fabric.
"""

from __future__ import annotations

import math

from fabriclab.transport.congestion.controller import Ack, CongestionController, Loss, NetworkPath

_GAIN = 1 / 16
# In round trips.
_DECREASE_INTERVAL = 3
_ALPHA_INTERVAL = 3
_INCREASE_INTERVAL = 3
_FAST_RECOVERY_STEPS = 5
# Shares of the line rate.
_ADDITIVE_STEP = 0.01
_HYPER_STEP = 0.05
_LEAST_RATE = 0.0025


class Dcqcn(CongestionController):
    rate: float

    def __init__(self, path: NetworkPath) -> None:
        super().__init__(path)
        self.window = math.inf
        self.rate = self._target = float(path.rate)
        self._alpha = 1.0
        self._stage = 0
        self._was_marked = False
        # A mark inside the decrease interval is kept, and acted on when that ends.
        self._is_cut_due = False
        self._cut_at = self._alpha_at = self._raised_at = -math.inf

    def on_ack(self, ack: Ack) -> None:
        self._catch_up(ack.now)
        if ack.marked:
            self._cut(ack.now)

    def on_loss(self, loss: Loss) -> None:
        if loss.trimmed:
            self._catch_up(loss.now)
            self._cut(loss.now)

    @property
    def _next_cut_at(self) -> float:
        return self._cut_at + _DECREASE_INTERVAL * self.path.round_trip

    def _cut(self, now: float) -> None:
        self._was_marked = True
        self._is_cut_due = now < self._next_cut_at
        if self._is_cut_due:
            return
        if self._cut_at == -math.inf:
            self._alpha_at = now
        # As in NICs: cuts in a row leave the target where the first found it.
        if self._stage:
            self._target = self.rate
        self.rate = max(_LEAST_RATE * self.path.rate, self.rate * (1 - self._alpha / 2))
        self._cut_at = now
        self._raised_at = now
        self._stage = 0

    def _catch_up(self, now: float) -> None:
        """Its timers are worked out when they matter, so nothing ticks while the connection is idle."""
        if self._cut_at == -math.inf:
            return
        if self._is_cut_due and now >= self._next_cut_at:
            self._cut(self._next_cut_at)
        path = self.path
        if ticks := int((now - self._alpha_at) / (_ALPHA_INTERVAL * path.round_trip)):
            self._alpha = ((1 - _GAIN) * self._alpha + _GAIN * self._was_marked) * (1 - _GAIN) ** (ticks - 1)
            self._alpha_at = self._alpha_at + ticks * _ALPHA_INTERVAL * path.round_trip
            self._was_marked = False
        while now - self._raised_at > _INCREASE_INTERVAL * path.round_trip and self.rate < 0.999 * path.rate:
            self._raised_at += _INCREASE_INTERVAL * path.round_trip
            self._stage += 1
            if self._stage > _FAST_RECOVERY_STEPS:
                step = _HYPER_STEP if self._stage > 2 * _FAST_RECOVERY_STEPS else _ADDITIVE_STEP
                self._target = min(path.rate, self._target + step * path.rate)
            self.rate = (self.rate + self._target) / 2
