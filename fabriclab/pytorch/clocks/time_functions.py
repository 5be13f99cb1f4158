"""Puts the script's clock behind Python's functions of time, for those callers that are to have it."""

from __future__ import annotations

import concurrent.futures
import ctypes
import datetime
import functools
import gc
import logging
import math
import multiprocessing.pool
import multiprocessing.process
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from fabriclab.pytorch.clocks.callers import Caller, caller_of, is_for_the_script
from fabriclab.pytorch.clocks.clock import Dial, ScriptClock
from fabriclab.pytorch.clocks.helpers import is_main_thread

# Every run starts on hosts that have been up for about a day.
_UPTIME = 100_000
# Until 2038 a float of seconds since 1970 tells times apart by 238 ns, and a `datetime` by a microsecond.
_FLOAT_TICK_NS = 250
_DATETIME_TICK_NS = 1000
_NS_PER_SECOND = 10**9
_SPINNERS = Caller.SCRIPT, Caller.LIBRARY
_READERS = *_SPINNERS, Caller.STOPWATCH


class _TimeFunction:
    """Like the built-in that it replaces, and unlike a function, it does not become a method in a class."""

    def __init__(self, name: str, clock: ScriptClock) -> None:
        self._host = getattr(time, name)
        self._clock = clock
        functools.update_wrapper(cast(Any, self), self._host)
        self._name = name
        setattr(time, name, self)

    def __reduce__(self) -> str:
        return self._name

    def _caller(self, frame: FrameType | None) -> Caller:
        caller = caller_of(frame) if self._clock.is_in_use else Caller.MACHINERY
        # The script's own locks are taken in virtual time, so their holder needs the clock to move.
        return Caller.LIBRARY if caller is Caller.FILE_LOCK and is_for_the_script(frame) else caller


class _Reading(_TimeFunction):
    def __init__(self, name: str, clock: ScriptClock, dial: Dial, tick_ns: int) -> None:
        super().__init__(name, clock)
        self._dial = dial
        self._tick_ns = tick_ns
        self._is_in_ns = name.endswith("_ns")

    def __call__(self) -> Any:
        caller = self._caller(sys._getframe().f_back)
        if caller not in _READERS:
            return self._host()
        ns = self._clock.read_ns(self._dial, self._tick_ns, may_spin=caller in _SPINNERS)
        return ns if self._is_in_ns else ns / _NS_PER_SECOND


class _Sleep(_TimeFunction):
    def __call__(self, seconds: float, /) -> None:
        frame = sys._getframe().f_back
        caller = self._caller(frame)
        if frame and caller in _READERS:
            self._clock.sleep(seconds, frame)
        elif caller is Caller.FILE_LOCK:
            self._clock.sleep_for_a_lock(seconds)
        else:
            self._host(seconds)


def replace_time_functions(clock: ScriptClock, epoch: int) -> None:
    calendar = Dial(epoch)
    uptime = Dial(_UPTIME)
    _Reading("time", clock, calendar, max(_FLOAT_TICK_NS, math.ceil(math.ulp(epoch) * _NS_PER_SECOND)))
    _Reading("time_ns", clock, calendar, 1)
    for name in ("monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"):
        _Reading(name, clock, uptime, 1)
    _Sleep("sleep", clock)
    _replace_timeits_timer()
    _replace_now(clock, calendar)
    # This is where a record's `relativeCreated` counts from. Python 3.13 keeps it in nanoseconds.
    start: Any = vars(logging)["_startTime"]
    vars(logging)["_startTime"] = epoch * _NS_PER_SECOND if isinstance(start, int) else float(epoch)
    _watch_polls(clock)


def _replace_timeits_timer() -> None:
    hosts = timeit.default_timer
    timeit.default_timer = time.perf_counter
    for function in (timeit.Timer.__init__, timeit.timeit, timeit.repeat):
        defaults = function.__defaults__ or ()
        function.__defaults__ = tuple(time.perf_counter if each is hosts else each for each in defaults)


def _replace_now(clock: ScriptClock, calendar: Dial) -> None:
    """The class itself is changed, since a subclass in its place would break `isinstance` and pickles."""
    (methods,) = gc.get_referents(vars(datetime.datetime))
    hosts_now = methods["now"]
    hosts_utcnow = methods["utcnow"]

    def read(frame: FrameType | None) -> float | None:
        if not clock.is_in_use or caller_of(frame) not in _SPINNERS:
            return None
        return clock.read_ns(calendar, _DATETIME_TICK_NS, may_spin=True) // 1000 / 10**6

    def now(kind: Any, tz: datetime.tzinfo | None = None) -> Any:
        seconds = read(sys._getframe().f_back)
        return hosts_now(kind, tz) if seconds is None else kind.fromtimestamp(seconds, tz)

    def utcnow(kind: Any) -> Any:
        seconds = read(sys._getframe().f_back)
        if seconds is None:
            return hosts_utcnow(kind)
        return kind.fromtimestamp(seconds, datetime.UTC).replace(tzinfo=None)

    methods.update(now=classmethod(now), utcnow=classmethod(utcnow))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def _watch_polls(clock: ScriptClock) -> None:
    """Tells the clock when the script asks whether a child or a thread has ended."""

    def watched(ask: Callable[[Any], Any], is_over: Callable[[Any], bool]) -> Callable[[Any], Any]:
        @functools.wraps(ask)
        def ask_and_note(helper: Any) -> Any:
            answer = ask(helper)
            frame = sys._getframe().f_back
            if frame and caller_of(frame) in _SPINNERS and is_main_thread():
                file = frame.f_code.co_filename
                clock.note_poll(file, is_over=is_over(answer), has_ended=lambda: is_over(ask(helper)))
            return answer

        return ask_and_note

    process: Any = multiprocessing.process.BaseProcess
    process.exitcode = property(watched(process.exitcode.fget, lambda status: status is not None))
    questions: list[tuple[type, str, Callable[[Any], bool]]] = [
        (subprocess.Popen, "poll", lambda status: status is not None),
        (threading.Thread, "is_alive", lambda is_alive: not is_alive),
        (process, "is_alive", lambda is_alive: not is_alive),
        (concurrent.futures.Future, "done", bool),
        (multiprocessing.pool.ApplyResult, "ready", bool),
    ]
    for kind, name, is_over in questions:
        setattr(kind, name, watched(getattr(kind, name), is_over))
