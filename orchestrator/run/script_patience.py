"""Tells a script that polls for a rank which is asleep or computing from one that polls for ever."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.units import DAY
from fabriclab.model.counters import Activity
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
# The ranks are looked at after every so many wake-ups, since a long wait may end just as the budget does.
_WAKEUPS_BETWEEN_LOOKS = 1000


class ScriptPatience:
    def __init__(self, rank_states: Callable[[], list[RankState]]) -> None:
        self._rank_states = rank_states
        self._polling_since = 0
        self._wakeups = 0
        # The longest wait seen during this budget of polling: what was left of it, and when it ends.
        self._longest_wait = 0, 0
        # When each of the long waits ends that have excused the polling.
        self._excuses: set[int] = set()

    def note(self, now: int, activity: Activity) -> None:
        if activity.news:
            self._start_budget(now)
            self._excuses.clear()
            return
        self._wakeups += activity.wakeups
        if self._wakeups >= _WAKEUPS_BETWEEN_LOOKS:
            self._look(now)

    def excuses_polling(self, now: int) -> bool:
        """Whether some rank has been in a long sleep, computation or timeout, which may change things."""
        self._look(now)
        left, end = self._longest_wait
        is_long = left > (now - self._polling_since) // _SHARE_OF_THE_POLLING
        self._start_budget(now)
        if is_long:
            self._excuses.add(end)
        return is_long and len(self._excuses) <= _MOST_EXCUSES

    def _start_budget(self, now: int) -> None:
        self._polling_since = now
        self._wakeups = 0
        self._longest_wait = 0, 0

    def _look(self, now: int) -> None:
        self._wakeups = 0
        ends = [end for state in self._rank_states() for end in (state.wakes_at, state.times_out_at) if end]
        self._longest_wait = max([self._longest_wait, *((end - now, end) for end in ends)])
