"""A rank's steps, and the faults that wait for one."""

from __future__ import annotations

from fabriclab.model.counters import Activity
from fabriclab.model.device import Context
from fabriclab.model.management import Stepped

# Only this many steps keep their times, so that an endless job does not fill the memory.
MAX_TIMED_STEPS = 100_000


class Steps:
    def __init__(self, context: Context, activity: Activity) -> None:
        # When each step started and ended.
        self.spans: list[tuple[int, int] | None] = []
        self.count = 0
        self._context = context
        self._activity = activity
        self._start = 0
        self._watched: set[int] = set()

    def start(self, time: int | None = None) -> None:
        self._start = self._context.queue.now if time is None else time

    def end(self) -> None:
        context = self._context
        self.count += 1
        if self.count <= MAX_TIMED_STEPS:
            self.spans.append((self._start, context.queue.now))
        self.start()
        self._activity.steps += 1
        self._activity.news += 1
        if self.count in self._watched:
            self._report(self.count)

    def join_at(self, steps: int) -> None:
        """Called on a spare that takes over a rank after this many steps."""
        self.count = steps
        self.spans = [None] * min(steps, MAX_TIMED_STEPS)
        self.start()

    def watch(self, steps: int) -> None:
        """Tells the orchestrator once this many steps have ended."""
        self._watched.add(steps)
        if self.count >= steps:
            self._report(steps)

    def _report(self, steps: int) -> None:
        self._context.runtime.report(Stepped(self._context.queue.now, self._context.address, steps))
