"""Measures for how long the foreground's connections have kept trying without getting any data through.

A connection gives up by itself when its path is broken. This is the second line of defence, and it trusts
nothing that the transport concludes. It ends a job whose data can never move, as behind a background job of a
higher priority that never lets up, and it lets a drill's invariants see a livelock.
"""

from __future__ import annotations

from fabriclab.core.units import MS, format_time
from fabriclab.model.counters import Activity

# A run without a time limit fails once a standstill is this many times `transport.give_up`, and this long.
_GIVE_UPS_TO_FAIL = 8
_LEAST_TIME_TO_FAIL = 80 * MS
# The gap between two retries counts for at most this fraction of `transport.give_up`. If it is longer, the
# sender was paused and tried nothing.
_TRIES_IN_A_GIVE_UP = 4


class Standstill:
    def __init__(self) -> None:
        # The longest so far, as a multiple of `transport.give_up`.
        self.longest = 0.0
        self._length = 0
        self._tried_at: int | None = None

    def note(self, now: int, activity: Activity, give_up: int) -> None:
        if activity.deliveries:
            self._length = 0
            self._tried_at = None
        elif activity.retries:
            if self._tried_at is not None:
                self._length += min(now - self._tried_at, give_up // _TRIES_IN_A_GIVE_UP)
            self._tried_at = now
            self.longest = max(self.longest, self._length / give_up)

    def complaint(self, give_up: int) -> str | None:
        if self._length < max(_GIVE_UPS_TO_FAIL * give_up, _LEAST_TIME_TO_FAIL):
            return None
        return (
            f"none of the job's data has got through for {format_time(self._length)}, though its paths are "
            "whole; if a higher priority is meant to starve it for so long, give it a --time-limit"
        )
