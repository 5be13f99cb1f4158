"""Tells a script that polls for a rank which is asleep or computing from one that polls for ever."""

from __future__ import annotations

from fabriclab.core.units import DAY
from fabriclab.model.management import RankState

# A script may sleep for days, which costs no wall time. The clock itself ends after 106 days.
SCRIPT_TIME_LIMIT = 90 * DAY
POLLS_FOR_EVER = (
    "the ranks only sleep or poll, and what they wait for has not come; "
    "if the job is right, give it a --time-limit"
)
# A wait counts as long if what is left of it is at least the time spent polling, divided by this.
_SHARE_OF_THE_POLLING = 1000
# Polling is excused by this many long waits in a row. A rank that polls seldom would excuse it for ever.
_MOST_EXCUSES = 20


class ScriptPatience:
    def __init__(self) -> None:
        self._polling_since = 0
        # When each of the long waits ends that have excused the polling.
        self._excuses: set[int] = set()

    def on_progress(self, now: int) -> None:
        self._polling_since = now
        self._excuses.clear()

    def excuses_polling(self, now: int, states: list[RankState]) -> bool:
        """Whether some rank is in a long sleep, computation or timeout, after which things may change."""
        soon = now + (now - self._polling_since) // _SHARE_OF_THE_POLLING
        self._polling_since = now
        ends = [end for state in states for end in (state.wakes_at, state.times_out_at) if end and end > soon]
        if ends:
            self._excuses.add(max(ends))
        return bool(ends) and len(self._excuses) <= _MOST_EXCUSES
