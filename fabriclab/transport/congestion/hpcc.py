"""HPCC: each switch port says how busy it is, and the sender aims just below full at the busiest.

Two successive records of in-band telemetry (INT) from one port give its utilisation: its queue as a share of
what the path holds, plus the share of its rate at which it sends. U is a moving average of the highest.
Each acknowledgement sets the rate to a reference rate times eta / U, plus an additive step. While U is below
eta, only the step is added, for up to maxStage RTTs in a row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from fabriclab.model.frames import HopRecord
from fabriclab.transport.congestion.built_in import NONE_GIVEN, BuiltInController, Given, Traits, register
from fabriclab.transport.congestion.constants import Constant, Count, Number, Rate
from fabriclab.transport.congestion.controller import Ack, NetworkPath

# Keeps eta / U finite on an idle path.
_LEAST_UTILISATION = 1e-3
# The cwnd also covers the frames that wait for one acknowledgement.
_SPARE_FRAMES = 2


@register
class Hpcc(BuiltInController):
    name = "hpcc"
    fallback_rank = 2
    traits = Traits(needs_telemetry=True)
    constants: ClassVar[Mapping[str, Constant]] = {
        "eta": Number(0.95, least=0.05, most=1, help="The target utilisation."),
        "max_stage": Count(5, least=0, most=1000, help="The RTTs in a row with only the additive step."),
        "rai": Rate(0.004, help="The additive step."),
        "rmin": Rate(0.0025, help="The least rate."),
    }

    def __init__(self, path: NetworkPath, given: Given = NONE_GIVEN) -> None:
        super().__init__(path, given)
        self._eta = self.constant("eta")
        self._max_stage = self.constant("max_stage")
        self._rai = self.constant("rai")
        self._rmin = self.constant("rmin")
        self._reference_rate = float(path.rate)
        self._reference_set_at = 0.0
        self._utilisation = self._eta
        # The RTTs in a row in which the rate has only had the additive step.
        self._stage = 0
        self._last_records: dict[int, HopRecord] = {}
        self._set_rate(path.rate)

    def on_ack(self, ack: Ack) -> None:
        samples = self._sample_hops(ack.hops)
        if not samples:
            return
        utilisation, interval = max(samples)
        base_rtt = self.path.round_trip
        self._utilisation += min(interval, base_rtt) / base_rtt * (utilisation - self._utilisation)
        is_multiplicative = self._utilisation >= self._eta or self._stage >= self._max_stage
        rate = self._reference_rate
        if is_multiplicative:
            rate *= self._eta / max(self._utilisation, _LEAST_UTILISATION)
        rate = self._set_rate(rate + self._rai)
        # The reference moves only once a frame that was sent under it has been acknowledged. Otherwise
        # the sender would react to the same queue several times.
        if ack.now - ack.round_trip >= self._reference_set_at:
            self._reference_rate = rate
            self._reference_set_at = ack.now
            self._stage = 0 if is_multiplicative else self._stage + 1

    def _sample_hops(self, records: tuple[HopRecord, ...]) -> list[tuple[float, float]]:
        """For each port with an earlier record: its utilisation, and the time between the two records."""
        samples = []
        for record in records:
            last = self._last_records.get(record.port)
            if last and record.time > last.time:
                interval = record.time - last.time
                byte_rate = record.rate / 8
                queued = min(record.queue_bytes, last.queue_bytes) / (byte_rate * self.path.round_trip)
                sending = (record.sent_bytes - last.sent_bytes) / interval / byte_rate
                samples.append((queued + sending, interval))
        for record in records:
            self._last_records[record.port] = record
        return samples

    def _set_rate(self, wanted: float) -> float:
        """Returns the rate that it has set, which is `wanted` within its limits."""
        path = self.path
        rate = min(max(wanted, self._rmin), path.rate)
        self.rate = rate
        self.window = rate / 8 * path.round_trip + _SPARE_FRAMES * path.frame
        return rate
