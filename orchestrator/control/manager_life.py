"""Whether the fabric manager is alive, and what waits for it while it is not.

The manager plans all that it does through a `ManagerLife`, in place of the control queue itself. While it is
dead, each of those actions is held as it comes due: hearing of a failure, planning, sending out routes, and
answering a shrink. Devices go on with the routes that they have. A manager that restarts has kept its state,
as one with a database does. It does at once all that was held, in order, and so catches up.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial

from fabriclab.core.units import NEVER, format_time
from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase

Action = Callable[[], None]


class ManagerLife:
    def __init__(self, control_queue: ControlQueue) -> None:
        self.died_at: int | None = None
        # Called when it has died, and when it has restarted and caught up.
        self.on_death: Action = lambda: None
        self.on_restart: Action = lambda: None
        self.note = control_queue.note
        self._control_queue = control_queue
        self._serials = itertools.count()
        # The actions that have yet to come due, by their times, phases and serial numbers.
        self._planned: dict[tuple[int, Phase, int], Action] = {}
        self._held: deque[Action] = deque()
        self._expected_restarts: set[int] = set()
        # The start and the end of its latest outage that is over.
        self._latest_outage: tuple[int, int] | None = None

    @property
    def now(self) -> int:
        return self._control_queue.now

    @property
    def is_dead(self) -> bool:
        return self.died_at is not None

    def at(self, time: int, phase: Phase, action: Action) -> None:
        """Does the action at that time, or when the manager is next alive."""
        key = (time, phase, next(self._serials))
        self._planned[key] = action
        self._control_queue.at(time, phase, partial(self._come_due, key))

    def cancel(self, action: Action) -> None:
        self._planned = {key: each for key, each in self._planned.items() if each != action}
        self._held = deque(each for each in self._held if each != action)

    def _come_due(self, key: tuple[int, Phase, int]) -> None:
        action = self._planned.pop(key, None)
        if action and self.is_dead:
            self._held.append(action)
        elif action:
            action()

    def kill(self, *, is_standing: bool) -> None:
        """A standing death comes after the standing faults before it, which the manager had dealt with."""
        if self.is_dead:
            return
        while is_standing and self._planned and (first := min(self._planned))[0] <= self.now:
            self._come_due(first)
        self.died_at = self.now
        self.on_death()

    def restart(self) -> None:
        if self.died_at is None:
            return
        self._latest_outage = (self.died_at, self.now)
        self.died_at = None
        while self._held:
            self._held.popleft()()
        self.on_restart()

    def expect_restart(self, time: int) -> None:
        """A run that has nothing else to do waits for a restart only if a fault has planned one."""
        self._expected_restarts.add(time)
        self._control_queue.at(time, Phase.HEARING, partial(self._expected_restarts.discard, time))

    @property
    def next_restart(self) -> int:
        """It is `NEVER` if the manager is alive, or if nothing is planned that would restart it."""
        return min([NEVER, *self._expected_restarts]) if self.is_dead else NEVER

    @property
    def latest_outage(self) -> tuple[int, int | None] | None:
        """When it last died, and when it restarted unless it is still dead."""
        return self._latest_outage if self.died_at is None else (self.died_at, None)

    def absence(self, since: int) -> str | None:
        """For an error whose cause may lie as far back as `since`: says if the manager was dead then."""
        if self.died_at is not None:
            return f"the manager is dead, so no route or group has changed since {format_time(self.died_at)}"
        if self._latest_outage and self._latest_outage[1] > since:
            start, end = map(format_time, self._latest_outage)
            return f"the manager was dead from {start} to {end}, and changed no route or group then"
        return None
