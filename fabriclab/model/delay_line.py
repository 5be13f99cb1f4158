"""Actions that are put off, and keep their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from fabriclab.model.device import Context


class DelayLine:
    def __init__(self, context: Context) -> None:
        # When the latest action is due.
        self.end = 0
        self._clock = context.queue
        self._timer = context.timer(self._run_due)
        self._actions: deque[tuple[int, Callable[[], None]]] = deque()

    def __len__(self) -> int:
        return len(self._actions)

    def at(self, time: int, action: Callable[[], None]) -> None:
        """Runs `action` at `time`, or just after the previous action if that is due later."""
        self.end = max(self.end, time)
        self._actions.append((self.end, action))
        self._timer.set(self._next_due)

    @property
    def _next_due(self) -> int:
        time, _ = self._actions[0]
        return time

    def clear(self) -> None:
        self._actions.clear()
        self._timer.clear()

    def _run_due(self) -> None:
        while self._actions and self._next_due <= self._clock.now:
            _, action = self._actions.popleft()
            action()
        if self._actions:
            self._timer.set(self._next_due)
