"""What a congestion controller is told, and what it decides. In bytes, seconds and bits per second."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.model.frames import HopRecord


class NetworkPath(NamedTuple):
    # Of the cables that the connection may use, together.
    rate: int
    # The longest on the idle fabric.
    round_trip: float
    # A full frame on the wire.
    frame: int
    # Whether a full queue trims frames, instead of dropping them.
    trims: bool

    @property
    def bdp(self) -> float:
        return self.rate / 8 * self.round_trip


class Ack(NamedTuple):
    now: float
    # What has arrived since the last one.
    size: int
    round_trip: float
    # The part of that which was spent in queues.
    delay: float
    marked: bool
    hops: tuple[HopRecord, ...]
    in_flight: int


class Loss(NamedTuple):
    now: float
    size: int
    sent: float
    trimmed: bool
    in_flight: int


class CongestionController:
    """One for each connection. It steers by setting `window` and `rate`."""

    def __init__(self, path: NetworkPath) -> None:
        self.path = path
        # What may be unacknowledged. One frame always may.
        self.window = 1.5 * path.bdp
        # None for no pacing.
        self.rate: float | None = None

    def on_ack(self, ack: Ack) -> None:
        pass

    def on_loss(self, loss: Loss) -> None:
        """Called for each frame."""

    def on_timeout(self, now: float) -> None:
        pass
