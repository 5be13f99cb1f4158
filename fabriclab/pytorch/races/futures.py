"""What waiting for a future orders.

A callback runs whenever its future completes, which is a matter of timing. So it gets a lane of its own.
That comes after the future and the `then`, and before whatever waits for the future that `then` returned.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fabriclab.pytorch.races.checker import Checker
from fabriclab.pytorch.races.operators import Watching
from fabriclab.pytorch.races.order import Clock, Kind, join
from fabriclab.pytorch.streams import current_stream

Callback = Callable[[Any], Any]


class Futures:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        # For each future, all that has ended once it is complete. That is filled in by then.
        self._clocks: weakref.WeakKeyDictionary[Any, Clock] = weakref.WeakKeyDictionary()
        self._when_done = torch._C.Future.add_done_callback

    def install(self) -> None:
        checker = self._checker
        future = torch._C.Future
        checker.wrap(future, "wait", self._wait)
        checker.wrap(future, "done", self._done)
        checker.wrap(future, "set_result", self._set_result)
        checker.wrap(future, "then", self._then)
        checker.wrap(future, "add_done_callback", self._then)
        checker.wrap(torch.futures, "collect_all", self._collect_all)
        checker.wrap(dist, "_register_comm_hook", self._register_comm_hook)

    def promise(self, future: Any, clock: Clock) -> None:
        self._clocks[future] = clock

    def _clock_of(self, future: Any) -> Clock:
        return self._clocks.setdefault(future, {})

    def leave_to_ddp(self, future: Any) -> None:
        """DDP waits in C++, where that cannot be seen: as the backward pass ends, or else at once."""
        clock = self._clock_of(future)

        def wait() -> None:
            lane = self._checker.lane_of()
            self._when_done(future, lambda _: self._checker.order.wait(lane, clock))

        if torch._C._current_autograd_node() is None:
            wait()
        else:
            torch.autograd.Variable._execution_engine.queue_callback(wait)

    def _register_comm_hook(self, register: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
        def hook_for_ddp(state: Any, bucket: Any) -> Any:
            future = hook(state, bucket)
            # DDP has an error of its own for anything else.
            if isinstance(future, torch._C.Future):
                self.leave_to_ddp(future)
            return future

        register(reducer, state, hook_for_ddp)

    def _wait(self, wait: Callable[[Any], Any], future: Any) -> Any:
        try:
            return wait(future)
        finally:
            self._checker.wait(self._clock_of(future))

    def _done(self, done: Callable[[Any], bool], future: Any) -> bool:
        if is_done := done(future):
            self._checker.stop_the_host(self._clock_of(future))
        return is_done

    def _set_result(self, set_result: Callable[[Any, Any], None], future: Any, result: Any) -> None:
        join(self._clock_of(future), self._checker.lane_of().clock)
        set_result(future, result)

    def _collect_all(self, collect_all: Callable[[Sequence[Any]], Any], futures: Sequence[Any]) -> Any:
        clock: Clock = {}

        def gather(own: Clock) -> Callback:
            return lambda _: join(clock, own)

        # These callbacks are added first, so they run before the whole is complete.
        for future in futures:
            self._when_done(future, gather(self._clock_of(future)))
        whole = collect_all(futures)
        self.promise(whole, clock)
        return whole

    def _then(self, then: Callable[[Any, Callback], Any], future: Any, callback: Callback) -> Any:
        before = self._clock_of(future)
        clock = dict(self._checker.lane_of().clock)

        def on_its_own_lane(completed: Any) -> Any:
            join(clock, before)
            with self._in_a_callback(clock):
                return callback(completed)

        later = then(future, on_its_own_lane)
        if later is not None:
            self.promise(later, clock)
        return later

    def _seeing_operators(self) -> contextlib.AbstractContextManager[object]:
        """A callback may run while an operator waits for its data, and the mode is off inside an operator."""
        if any(isinstance(mode, Watching) for mode in _get_current_dispatch_mode_stack()):
            return contextlib.nullcontext()
        return Watching(self._checker)

    @contextlib.contextmanager
    def _in_a_callback(self, clock: Clock) -> Iterator[None]:
        """What is inside comes after `clock`, and is then added to it."""
        checker = self._checker
        with checker.lock:
            lane = checker.order.spare(Kind.CALLBACK, clock)
            lane.is_taken = True
            checker.order.wait(lane, clock)
            checker.order.advance(lane)
        outer = checker.thread.callback
        checker.thread.callback = lane, current_stream()
        try:
            with checker.hiding(False), self._seeing_operators():
                yield
        finally:
            checker.thread.callback = outer
            join(clock, lane.clock)
            lane.is_taken = False
