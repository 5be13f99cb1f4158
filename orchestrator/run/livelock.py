"""Ends a job that only polls, when no time limit was given.

Such a job never lets the fabric drain, so it is never seen to hang. The detector counts events and not
seconds of wall time, so it fires at the same point in every run.
"""

from __future__ import annotations

from fabriclab.model.counters import Activity

# So many events may pass in which ranks only sleep, or read what they have read before.
POLLING_BUDGET = 100_000
# So many may pass in which they also send each other small messages, but never a new one.
REPEATING_BUDGET = 400_000
# Below this many wake-ups of programs, the events are the fabric's own work, and that ends by itself.
_LEAST_WAKEUPS = 2_000
# Thousands of ranks all wake and send before the first byte arrives, so a large fabric needs more.
_LEAST_WAKEUPS_PER_XPU = 50


class LivelockDetector:
    def __init__(self, xpus: int) -> None:
        self._least_wakeups = max(_LEAST_WAKEUPS, _LEAST_WAKEUPS_PER_XPU * xpus)
        self._since_news = Activity()
        self._since_exchange = Activity()

    def complaint(self, activity: Activity) -> str | None:
        """Takes in one tick's activity, and gives the error's message once a budget is spent."""
        self._since_exchange.add(activity)
        self._since_news.add(activity)
        if activity.news or activity.exchanges:
            self._since_exchange.take()
        if activity.news:
            self._since_news.take()
        only_polls = self._overrun(self._since_exchange, POLLING_BUDGET)
        return only_polls or self._overrun(self._since_news, REPEATING_BUDGET)

    def _overrun(self, without_progress: Activity, budget: int) -> str | None:
        if without_progress.events <= budget or without_progress.wakeups <= self._least_wakeups:
            return None
        return (
            f"no progress in {budget:,} events (no step, and no rank got new data); "
            "if the job is right, call xpu.step() in its loop or give it a --time-limit"
        )
