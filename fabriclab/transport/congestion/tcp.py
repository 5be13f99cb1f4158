"""A TCP-like baseline: slow start, one more frame each RTT, and half the cwnd after a loss."""

from __future__ import annotations

import math

from fabriclab.core.units import MS, US
from fabriclab.transport.congestion.built_in import NONE_GIVEN, BuiltInController, Given, Traits, register
from fabriclab.transport.congestion.controller import Ack, Loss, NetworkPath

_INITIAL_CWND_FRAMES = 10
_LEAST_SSTHRESH_FRAMES = 2


@register
class Tcp(BuiltInController):
    name = "tcp"
    fallback_rank = 5
    traits = Traits(needs_order=True, least_timeout=MS, kernel_latency=10 * US)

    def __init__(self, path: NetworkPath, given: Given = NONE_GIVEN) -> None:
        super().__init__(path, given)
        self.window = _INITIAL_CWND_FRAMES * path.frame
        self._ssthresh = math.inf
        self._halved_at = -1.0

    def on_ack(self, ack: Ack) -> None:
        # A cwnd that is less than half used does not grow, since nothing shows that the path has the room.
        if 2 * (ack.in_flight + ack.size) < self.window:
            return
        if self.window < self._ssthresh:
            self.window += ack.size
        else:
            self.window += ack.size * self.path.frame / self.window

    def on_loss(self, loss: Loss) -> None:
        # All the losses of one flight of frames halve the cwnd once.
        if loss.sent > self._halved_at:
            self._halve_ssthresh(min(self.window, loss.in_flight + loss.size), loss.now)
            self.window = self._ssthresh

    def on_timeout(self, now: float) -> None:
        self._halve_ssthresh(self.window, now)
        self.window = self.path.frame

    def _halve_ssthresh(self, flight_size: float, now: float) -> None:
        self._ssthresh = max(flight_size / 2, _LEAST_SSTHRESH_FRAMES * self.path.frame)
        self._halved_at = now
