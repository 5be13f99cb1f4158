"""How long a sender waits: for an acknowledgement, and for a frame that others have overtaken."""

from __future__ import annotations

from fabriclab.model.settings import TransportSettings

# Back-off stops at this share of `give_up`, so a peer is asked this often before it counts as gone.
_PROBES_BEFORE_GIVING_UP = 256
_MAX_REORDER_GROWTH = 32


class RtoEstimator:
    __slots__ = ("_least", "_settings", "_smoothed", "_variation", "backoffs", "reorder_allowance")

    def __init__(self, settings: TransportSettings, least_timeout: int) -> None:
        self._least = least_timeout
        self._settings = settings
        self._smoothed = settings.rtt_ps
        self._variation = settings.rtt_ps // 4
        self.backoffs = 0
        self.reorder_allowance = settings.reorder_allowance

    def sample(self, round_trip: int) -> None:
        """The estimator of RFC 6298."""
        error = round_trip - self._smoothed
        self._smoothed += error >> 3
        self._variation += (abs(error) - self._variation) >> 2

    def timeout(self) -> int:
        # A receiver may hold its acknowledgement for one idle round trip.
        idle = self._settings.rtt_ps
        timeout = max(max(self._smoothed + 4 * self._variation, idle) + idle, self._least)
        if not self.backoffs:
            return timeout
        cap = self._settings.give_up // _PROBES_BEFORE_GIVING_UP
        return max(timeout, min(timeout << self.backoffs, cap))

    def last_chance_interval(self) -> int:
        """Between probes once giving up is near, whatever the round trips have been."""
        return max(self._settings.give_up // _PROBES_BEFORE_GIVING_UP, self._least, 1)

    def allow_for(self, delay: int) -> None:
        self._least = max(self._least, delay)
        self.reorder_allowance = max(self.reorder_allowance, delay)

    def resent_needlessly(self) -> None:
        """A frame taken for lost had only been overtaken: allow for more reordering."""
        limit = _MAX_REORDER_GROWTH * self._settings.rtt_ps
        self.reorder_allowance = max(self.reorder_allowance, min(2 * self.reorder_allowance, limit))
