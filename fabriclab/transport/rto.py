"""Estimates how long a sender should wait: for an acknowledgement, and for a frame that was overtaken.

The timeout follows RFC 6298, with its names. `recovery` runs the timer.
"""

from __future__ import annotations

from fabriclab.model.settings import TransportSettings

# The gains alpha = 1/8 and beta = 1/4, as shifts.
_ALPHA_SHIFT = 3
_BETA_SHIFT = 2
_K = 4
# Back-off stops at this share of `give_up`, so a peer is asked this often before it counts as gone.
_PROBES_BEFORE_GIVING_UP = 256
_MAX_REORDER_RTTS = 32


class RtoEstimator:
    __slots__ = ("_backoff_cap", "_base_rtt", "_least", "_rttvar", "_srtt", "backoffs", "reorder_allowance")

    def __init__(self, settings: TransportSettings, least_timeout: int) -> None:
        self._least = least_timeout
        self._base_rtt = settings.rtt_ps
        self._backoff_cap = settings.give_up // _PROBES_BEFORE_GIVING_UP
        # The path is known, so the estimate starts from its idle RTT and not from a first sample.
        self._srtt = self._base_rtt
        self._rttvar = self._base_rtt // _K
        # How often the timeout is doubled.
        self.backoffs = 0
        self.reorder_allowance = settings.reorder_allowance

    def sample(self, rtt_ps: int) -> None:
        error = rtt_ps - self._srtt
        self._srtt += error >> _ALPHA_SHIFT
        self._rttvar += (abs(error) - self._rttvar) >> _BETA_SHIFT

    def timeout(self) -> int:
        # A receiver may hold its acknowledgement back for one base RTT, which comes on top.
        expected = max(self._srtt + _K * self._rttvar, self._base_rtt) + self._base_rtt
        timeout = max(expected, self._least)
        if not self.backoffs:
            return timeout
        return max(timeout, min(timeout << self.backoffs, self._backoff_cap))

    def last_chance_interval(self) -> int:
        """The time between probes once giving up is near, whatever the RTTs have been."""
        return max(self._backoff_cap, self._least, 1)

    def allow_for(self, delay: int) -> None:
        """Makes sure that a frame which is this late is not taken for lost."""
        self._least = max(self._least, delay)
        self.allow_reordering(delay)

    def allow_reordering(self, delay: int) -> None:
        self.reorder_allowance = max(self.reorder_allowance, delay)

    def on_spurious_retransmit(self) -> None:
        """A frame that was taken for lost had only been overtaken, so more reordering is allowed for."""
        doubled = min(2 * self.reorder_allowance, _MAX_REORDER_RTTS * self._base_rtt)
        self.allow_reordering(doubled)
