"""An asyncio event loop on the virtual clock. Its xPU steps it; it never blocks and has no sockets."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
import sys
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextvars import Context
from typing import Any, TypeVarTuple

from fabriclab.core.events import EventQueue, Timer
from fabriclab.core.units import NEVER, SECOND

_Args = TypeVarTuple("_Args")

# A longer delay is cut to this, so that it fits the clock.
_MAX_DELAY_SECONDS = 1e9
# Cancelled timers are swept out once there are this many more than half of all.
_MIN_CANCELLED_TIMERS = 100
# The first unnoticed error is the one that is reported, so a few tasks that died of one are enough.
_FAILED_TASKS_KEPT = 64


class _Future(asyncio.Future[Any]):
    """asyncio keeps futures in sets. Hashing them by age, not address, gives those sets one order."""

    _loop: VirtualLoop

    def __init__(self, serial: int, loop: VirtualLoop) -> None:
        self._serial = serial
        super().__init__(loop=loop)

    def set_exception(self, exception: type | BaseException) -> None:
        self._loop.was_interrupted = True
        super().set_exception(exception)

    def __hash__(self) -> int:
        return self._serial


class _Task(asyncio.Task[Any]):
    """A task that is hashed by age, like `_Future`."""

    _loop: VirtualLoop

    def __init__(self, serial: int, coroutine: Any, **options: Any) -> None:
        self._serial = serial
        super().__init__(coroutine, **options)

    def cancel(self, msg: Any = None) -> bool:
        self._loop.was_interrupted = True
        return super().cancel(msg)

    def __hash__(self) -> int:
        return self._serial


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, clock: EventQueue, alarm: Timer) -> None:
        """`alarm` is set for when the loop next needs a step."""
        self.tasks: dict[asyncio.Task[Any], None] = {}
        # The first error that a plain callback raised. Nobody can await one, so the rank fails with it.
        self.callback_error: BaseException | None = None
        # Whether any task has been cancelled, or any wait has failed.
        self.was_interrupted = False
        self._failed_tasks: list[asyncio.Task[Any]] = []
        self._clock = clock
        self._alarm = alarm
        self._serials = itertools.count()
        self._ready: deque[asyncio.Handle] = deque()
        # A heap of the deadline in picoseconds, a serial number that breaks ties, and the handle.
        self._timers: list[tuple[int, int, asyncio.TimerHandle]] = []
        self._cancelled_timers = 0
        self._generators: weakref.WeakKeyDictionary[AsyncGenerator[Any], None] = weakref.WeakKeyDictionary()
        # The tasks that close asynchronous generators. They go on when all others are cancelled.
        self._closers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._closed = False

    def has_ready(self) -> bool:
        """Whether anything can run now. Also keeps the alarm set for the first timer that cannot."""
        timers = self._timers
        while timers:
            deadline, _, handle = timers[0]
            if not handle.cancelled():
                if deadline > self._clock.now:
                    self._alarm.set(deadline)
                    return bool(self._ready)
                self._ready.append(handle)
            heapq.heappop(timers)
        self._alarm.clear()
        return bool(self._ready)

    @property
    def wakes_at(self) -> int | None:
        return None if self._alarm.deadline == NEVER else self._alarm.deadline

    def run_round(self) -> int:
        """Runs the callbacks that are ready, but not those they add, and says how many there were."""
        count = len(self._ready)
        for _ in range(count):
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()
        return count

    @contextlib.contextmanager
    def as_running_loop(self) -> Iterator[None]:
        """Stands in for the thread's own loop, which may be a worker's, a test's or a notebook's."""
        outer = asyncio._get_running_loop()
        outer_task = outer and asyncio.current_task(outer)
        hooks = sys.get_asyncgen_hooks()
        if outer and outer_task:
            asyncio.tasks._leave_task(outer, outer_task)
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(self._generators.setdefault, self._close_generator)
        try:
            yield
        finally:
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer)
            if outer and outer_task:
                asyncio.tasks._enter_task(outer, outer_task)

    def unnoticed_errors(self) -> list[BaseException]:
        """The errors of the tasks that failed and were never awaited."""
        unasked = [task for task in self._failed_tasks if task._log_traceback]
        return [task._exception for task in unasked if task._exception]

    def cancel_tasks(self) -> None:
        for task in self.tasks:
            if task not in self._closers:
                task.cancel()

    def close_generators(self) -> None:
        for generator in list(self._generators):
            self._close_generator(generator)

    def _close_generator(self, generator: AsyncGenerator[Any]) -> None:
        self._generators.pop(generator, None)
        if not self._closed:
            closer = self.create_task(generator.aclose())
            self._closers.add(closer)

    def close(self) -> None:
        self._closed = True
        self._ready.clear()
        self._timers.clear()
        self._alarm.clear()

    def time(self) -> float:
        return self._clock.now / SECOND

    def call_soon(
        self, callback: Callable[[*_Args], object], *args: *_Args, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        if not self._closed:
            self._ready.append(handle)
        return handle

    def call_later(
        self,
        delay: float,
        callback: Callable[[*_Args], object],
        *args: *_Args,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(self.time() + delay, callback, args, self, context)
        return self._schedule(handle, origin=self._clock.now, seconds=delay)

    def call_at(
        self, when: float, callback: Callable[[*_Args], object], *args: *_Args, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        return self._schedule(handle, origin=0, seconds=when)

    def _schedule(self, handle: asyncio.TimerHandle, origin: int, seconds: float) -> asyncio.TimerHandle:
        if math.isnan(seconds):
            raise ValueError("a delay cannot be NaN")
        if seconds != math.inf and not self._closed:
            seconds = min(max(float(seconds), 0), _MAX_DELAY_SECONDS)
            deadline = min(origin + round(seconds * SECOND), NEVER - 1)
            self._add_timer(max(deadline, self._clock.now), handle)
        return handle

    def _add_timer(self, deadline: int, handle: asyncio.TimerHandle) -> None:
        heapq.heappush(self._timers, (deadline, next(self._serials), handle))

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        # Timeouts that never fire would otherwise pile up behind an earlier timer.
        self._cancelled_timers += 1
        if self._cancelled_timers > _MIN_CANCELLED_TIMERS + len(self._timers) // 2:
            self._timers[:] = sorted(timer for timer in self._timers if not timer[2].cancelled())
            self._cancelled_timers = 0

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(next(self._serials), self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        serial = next(self._serials)
        name = options.pop("name", None) or f"Task-{serial}"
        task = _Task(serial, coro, loop=self, name=name, **options)
        self.tasks[task] = None
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[task]
        # asyncio keeps this flag set for as long as nobody has looked at the task's error.
        if task._log_traceback:
            earlier = [each for each in self._failed_tasks[:_FAILED_TASKS_KEPT] if each._log_traceback]
            self._failed_tasks = [*earlier, task]

    def run_in_executor(
        self, executor: Any, func: Callable[[*_Args], Any], *args: *_Args
    ) -> asyncio.Future[Any]:
        """Runs the function at once: computing takes no virtual time, and a thread would not repeat."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def call_soon_threadsafe(
        self, callback: Callable[[*_Args], object], *args: *_Args, context: Any = None
    ) -> asyncio.Handle:
        raise RuntimeError("a program runs on virtual time, so another thread cannot wake it")

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # Other reports come from the garbage collector, at moments that do not repeat.
        if "handle" in context and self.callback_error is None:
            self.callback_error = context.get("exception")

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def get_debug(self) -> bool:
        return False
