"""Ends a job that only polls, when no time limit was given. It counts events, so it repeats exactly."""

from __future__ import annotations

from fabriclab.model.counters import Activity

# Events in which ranks only sleep, or read what they have read before.
POLLING_BUDGET = 100_000
# Events in which they also send each other small messages, but never a new one.
REPEATING_BUDGET = 400_000
# Below this many wake-ups of programs, the events are the fabric's own work, and that ends by itself.
_LEAST_WAKEUPS = 2_000


class LivelockDetector:
    def __init__(self) -> None:
        self._since_news = Activity()
        self._since_exchange = Activity()

    def complaint(self, lately: Activity) -> str | None:
        for stretch, progressed, budget in (
            (self._since_exchange, lately.news or lately.exchanges, POLLING_BUDGET),
            (self._since_news, lately.news, REPEATING_BUDGET),
        ):
            stretch.add(lately)
            if progressed:
                stretch.take()
            elif stretch.events > budget and stretch.wakeups > _LEAST_WAKEUPS:
                return (
                    f"no progress in {budget:,} events (no step, and no rank got new data); "
                    "if the job is right, call xpu.step() in its loop or give it a --time-limit"
                )
        return None
