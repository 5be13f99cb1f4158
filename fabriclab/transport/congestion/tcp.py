"""A TCP-like baseline: slow start, one more frame each round trip, and half as much after a loss."""

from __future__ import annotations

import math

from fabriclab.transport.congestion.controller import Ack, CongestionController, Loss, NetworkPath

_FIRST_FRAMES = 10


class Tcp(CongestionController):
    def __init__(self, path: NetworkPath) -> None:
        super().__init__(path)
        self.window = _FIRST_FRAMES * path.frame
        self._threshold = math.inf
        self._halved_at = -1.0

    def on_ack(self, ack: Ack) -> None:
        # A window that is not being used proves nothing.
        if 2 * (ack.in_flight + ack.size) >= self.window:
            self.window += (
                ack.size if self.window < self._threshold else ack.size * self.path.frame / self.window
            )

    def on_loss(self, loss: Loss) -> None:
        if loss.sent > self._halved_at:
            self.window = self._threshold = max(
                min(self.window, loss.in_flight + loss.size) / 2, 2 * self.path.frame
            )
            self._halved_at = loss.now

    def on_timeout(self, now: float) -> None:
        self._threshold = max(self.window / 2, 2 * self.path.frame)
        self._halved_at = now
        self.window = self.path.frame
