"""When a rank's work happens in virtual time, as far as the rank can know that by itself.

The default stream is the script: its time moves on as the script computes, and the script stands still when
that stream has to wait. What is put on a side stream is a `Task`, which starts when those before it have
ended. Only the end of a call has to come from the xPU, which reports it at once if a task waits for it.

There are two more clocks. The xPU computes for one stream at a time, so it has a time at which it is free.
And a GPU's host launches operators ahead of the GPU, so a side stream that does not wait for the default
stream may start work at a time which the default stream has passed.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fabriclab.core.units import SECOND, US
from fabriclab.model.speeds import Pace

# What the host is assumed to spend on an operator. It only limits how far ahead the host gets.
_LAUNCH_PS = 5 * US


@dataclass(eq=False, slots=True)
class Task:
    start_ps: int
    # None until it is known. It may then lie in the future.
    end_ps: int | None = None
    # It is called once the start is known, even after an error, and gives the end.
    action: Callable[[Task], int] | None = None
    # Its own, or that of a task before it.
    error: Exception | None = None
    # The call whose end this task is.
    number: int | None = None
    blockers: list[Task] = field(default_factory=list)
    dependents: list[Task] = field(default_factory=list)

    def call_to_wait_for(self) -> int:
        """A call that has to end before this task can."""
        task = self
        while task.number is None:
            task = task.blockers[-1]
        return task.number


@dataclass(eq=False)
class Lane:
    """Tasks that follow each other: a side stream's, or the starts of a group's calls."""

    last: Task = field(default_factory=lambda: Task(0, end_ps=0))


class Timeline:
    def __init__(self, start_ps: int, rate: int, count_operations: Callable[[], int]) -> None:
        self.lock = threading.RLock()
        # The side stream on which the script now works, if any.
        self.side: Lane | None = None
        # Operators since the host was last level with the default stream.
        self.launches = 0
        self.computing_until_ps = start_ps
        # The calls whose end some task waits for.
        self.watched: set[int] = set()
        # How many tasks have ended.
        self.ends = 0
        # The errors that the script has been given, after which its streams work again.
        self.raised: set[Exception] = set()
        # How fast the xPU computes, as it last said.
        self.pace = Pace()
        self._rate = rate
        self._count_operations = count_operations
        self._charged = 0
        self._default_ps = self._host_ps = start_ps
        self._catching_up: int | None = None

    @property
    def now_ps(self) -> int:
        """The default stream's time."""
        self.charge()
        return self._default_ps

    @property
    def host_ps(self) -> int:
        return min(self._host_ps + self.launches * _LAUNCH_PS, self.now_ps)

    def reach(self, time_ps: int, *, with_host: bool) -> None:
        """The default stream has waited until this time, and perhaps the host has too."""
        self._default_ps = max(self.now_ps, time_ps)
        if with_host:
            self._host_ps = self._default_ps
            self.launches = 0

    def charge(self) -> None:
        """Gives the operations that were counted lately to the stream that they were meant for."""
        with self.lock:
            if self.is_catching_up or not (length_ps := self.take_computing()):
                return
            if self.side is None:
                self._default_ps = self.compute(self._default_ps, length_ps)
            else:
                self.append(self.side, action=lambda task: self.compute(task.start_ps, length_ps))

    def take_computing(self) -> int:
        """The time that the operations take which have not been charged yet."""
        total_ps = self._count_operations() * SECOND // self._rate if self._rate else 0
        length_ps = total_ps - self._charged
        self._charged = total_ps
        return length_ps

    def compute(self, ready_ps: int, length_ps: int) -> int:
        """Gives the time at which this computing ends, after all that the xPU has been given before."""
        if not length_ps:
            return ready_ps
        self.computing_until_ps = self.pace.end_of(max(ready_ps, self.computing_until_ps), length_ps)
        return self.computing_until_ps

    def append(
        self,
        lane: Lane,
        after: Iterable[Task] = (),
        action: Callable[[Task], int] | None = None,
        not_before_ps: int = 0,
    ) -> Task:
        """Adds a task that follows the lane's last and all of `after`. If it can, it runs now."""
        with self.lock:
            task = Task(max(self.host_ps, not_before_ps), action=action)
            for earlier in dict.fromkeys([lane.last, *after]):
                if earlier.end_ps is None:
                    task.blockers.append(earlier)
                    earlier.dependents.append(task)
                    if earlier.number is not None:
                        self.watched.add(earlier.number)
                else:
                    self._follow(task, earlier)
            lane.last = task
            if not task.blockers:
                self._run(task)
            return task

    def end(self, task: Task, end_ps: int) -> None:
        """A call has ended. All that waited only for it runs now."""
        task.end_ps = end_ps
        self.ends += 1
        if task.number is not None:
            self.watched.discard(task.number)
        ended = deque([task])
        while ended:
            earlier = ended.popleft()
            for dependent in earlier.dependents:
                dependent.blockers.remove(earlier)
                self._follow(dependent, earlier)
                if not dependent.blockers:
                    self._run(dependent)
                    ended.append(dependent)
            earlier.dependents.clear()

    def _follow(self, task: Task, earlier: Task) -> None:
        task.start_ps = max(task.start_ps, earlier.end_ps or 0)
        if task.error is None and (earlier.error not in self.raised or task in earlier.dependents):
            task.error = earlier.error

    def _run(self, task: Task) -> None:
        task.end_ps = task.action(task) if task.action else task.start_ps
        # The action holds tensors, which may now be freed.
        task.action = None
        self.ends += 1

    @property
    def is_catching_up(self) -> bool:
        """Whether operators are now our own, which deliver results or were put off, and not the script's."""
        return self._catching_up == threading.get_ident()

    @contextlib.contextmanager
    def catching_up(self) -> Iterator[None]:
        self._catching_up = threading.get_ident()
        try:
            yield
        finally:
            self._catching_up = None
