"""What a congestion controller is told, and what it decides. In bytes, seconds and bits per second.

These names are public: docs/congestion.md shows them to users who write a controller of their own.
"""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.model.frames import HopRecord

_INITIAL_CWND_BDPS = 1.5


class NetworkPath(NamedTuple):
    # The rate of all the cables that the connection may use, together.
    rate: int
    # The base RTT: that of the connection's longest path, on the idle fabric.
    round_trip: float
    # The size of a full frame on the wire.
    frame: int
    # Whether a full queue trims frames, instead of dropping them.
    trims: bool

    @property
    def bdp(self) -> float:
        """The bandwidth-delay product."""
        return self.rate / 8 * self.round_trip


class Ack(NamedTuple):
    now: float
    # The bytes that have been acknowledged since the previous `Ack`.
    size: int
    # The RTT of the frame that this one answers, and the part of it that was spent in queues.
    round_trip: float
    delay: float
    # The ECN echo.
    marked: bool
    # In-band telemetry, from each switch that the frame crossed.
    hops: tuple[HopRecord, ...]
    in_flight: int


class Loss(NamedTuple):
    now: float
    size: int
    # When the lost frame was sent.
    sent: float
    trimmed: bool
    in_flight: int


class CongestionController:
    """One for each connection. It steers by setting `window` and `rate`."""

    def __init__(self, path: NetworkPath) -> None:
        self.path = path
        # The congestion window (cwnd): the bytes that may be unacknowledged. One frame always may.
        self.window = _INITIAL_CWND_BDPS * path.bdp
        # None for no pacing.
        self.rate: float | None = None

    def on_ack(self, ack: Ack) -> None:
        pass

    def on_loss(self, loss: Loss) -> None:
        """Called for each frame."""

    def on_timeout(self, now: float) -> None:
        """Called when the retransmission timeout fires."""
