"""Tells the script's clock of waits for a thread or a child that time out.

Such a wait takes wall time alone, so a loop that repeats it until a deadline would otherwise never end.
"""

from __future__ import annotations

import concurrent.futures
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.queues
import multiprocessing.synchronize
import queue
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fabriclab.pytorch.clocks.callers import Caller, caller_of
from fabriclab.pytorch.clocks.clock import ScriptClock

_TIMED_OUT = queue.Empty, queue.Full, subprocess.TimeoutExpired, multiprocessing.TimeoutError, TimeoutError


class _Wait(NamedTuple):
    owner: Any
    name: str
    # The timeout's place among the arguments, which include `self`.
    position: int
    # Is given the result and the arguments. The waits that lack this say so with an error.
    has_timed_out: Callable[[Any, tuple[Any, ...]], bool] = lambda *_: False


def _is_false(result: Any, _: object) -> bool:
    return not result


def _is_still_alive(_: object, arguments: tuple[Any, ...]) -> bool:
    return bool(arguments[0].is_alive())


_WAITS = (
    _Wait(threading.Event, "wait", 1, _is_false),
    _Wait(threading.Condition, "wait", 1, _is_false),
    _Wait(threading.Thread, "join", 1, _is_still_alive),
    _Wait(queue.Queue, "get", 2),
    _Wait(queue.Queue, "put", 3),
    _Wait(subprocess.Popen, "wait", 1),
    _Wait(subprocess.Popen, "communicate", 2),
    _Wait(concurrent.futures.Future, "result", 1),
    _Wait(multiprocessing.process.BaseProcess, "join", 1, _is_still_alive),
    _Wait(multiprocessing.queues.Queue, "get", 2),
    _Wait(multiprocessing.synchronize.Event, "wait", 1, _is_false),
    _Wait(multiprocessing.connection.Connection, "poll", 1, _is_false),
    _Wait(multiprocessing.pool.ApplyResult, "get", 1),
    _Wait(select, "select", 3, lambda ready, _: not any(ready)),
)


def watch_timed_waits(clock: ScriptClock) -> None:
    for wait in _WAITS:
        setattr(wait.owner, wait.name, _watched(wait, clock))


def _watched(wait: _Wait, clock: ScriptClock) -> Callable[..., Any]:
    own = getattr(wait.owner, wait.name)

    @functools.wraps(own)
    def wait_and_note(*arguments: Any, **options: Any) -> Any:
        seconds = arguments[wait.position] if len(arguments) > wait.position else options.get("timeout")
        frame = sys._getframe().f_back
        if not (
            seconds and frame and clock.is_in_use and caller_of(frame) in (Caller.SCRIPT, Caller.LIBRARY)
        ):
            return own(*arguments, **options)
        try:
            result = own(*arguments, **options)
        except _TIMED_OUT:
            clock.note_timed_wait(frame, seconds, has_timed_out=True)
            raise
        clock.note_timed_wait(frame, seconds, has_timed_out=wait.has_timed_out(result, arguments))
        return result

    return wait_and_note
