"""HPCC: each switch port says how busy it is, and the sender aims just below full at the busiest."""

from __future__ import annotations

from fabriclab.model.frames import HopRecord
from fabriclab.transport.congestion.controller import Ack, CongestionController, NetworkPath

_TARGET_USE = 0.95
_ADDITIVE_STAGES = 5
# Shares of the line rate.
_ADDITIVE_STEP = 0.004
_LEAST_RATE = 0.0025


class Hpcc(CongestionController):
    def __init__(self, path: NetworkPath) -> None:
        super().__init__(path)
        self._reference = float(path.rate)
        self._use = _TARGET_USE
        self._stage = 0
        self._committed_at = 0.0
        self._last: dict[int, HopRecord] = {}
        self._set_rate(path.rate)

    def on_ack(self, ack: Ack) -> None:
        period = self.path.round_trip
        readings = [
            self._reading(hop, last)
            for hop in ack.hops
            if (last := self._last.get(hop.port)) and hop.time > last.time
        ]
        self._last |= {hop.port: hop for hop in ack.hops}
        if not readings:
            return
        use, spacing = max(readings)
        self._use += min(spacing, period) / period * (use - self._use)
        is_scaled = self._use >= _TARGET_USE or self._stage >= _ADDITIVE_STAGES
        rate = (
            self._reference * (_TARGET_USE / max(self._use, 1e-3) if is_scaled else 1)
            + _ADDITIVE_STEP * self.path.rate
        )
        rate = self._set_rate(rate)
        # Only once the frames sent under the last reference have been heard of, or it would overreact.
        if ack.now - ack.round_trip >= self._committed_at:
            self._reference = rate
            self._stage = 0 if is_scaled else self._stage + 1
            self._committed_at = ack.now

    def _reading(self, hop: HopRecord, last: HopRecord) -> tuple[float, float]:
        spacing = hop.time - last.time
        line = hop.rate / 8
        queued = min(hop.queue_bytes, last.queue_bytes) / (line * self.path.round_trip)
        return queued + (hop.sent_bytes - last.sent_bytes) / spacing / line, spacing

    def _set_rate(self, rate: float) -> float:
        path = self.path
        self.rate = rate = min(max(rate, _LEAST_RATE * path.rate), path.rate)
        # The frames that wait for one acknowledgement come on top.
        self.window = rate / 8 * path.round_trip + 2 * path.frame
        return rate
