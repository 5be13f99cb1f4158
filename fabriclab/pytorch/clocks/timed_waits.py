"""Tells the script's clock of waits for a thread, a child or a socket that time out.

Such a wait takes wall time alone, so a loop that repeats it until a deadline would otherwise never end.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.queues
import multiprocessing.synchronize
import queue
import select
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from fabriclab.pytorch.clocks.callers import Caller, caller_of
from fabriclab.pytorch.clocks.clock import ScriptClock

_TIMED_OUT = queue.Empty, queue.Full, subprocess.TimeoutExpired, multiprocessing.TimeoutError, TimeoutError


class _Wait(NamedTuple):
    owner: Any
    name: str
    # The timeout's place among the arguments, which include `self`. A socket keeps its own.
    position: int | None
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
    _Wait(selectors.DefaultSelector, "select", 1, _is_false),
    *(_Wait(socket.socket, name, None) for name in ("recv", "recvfrom", "accept")),
)


def watch_timed_waits(clock: ScriptClock) -> None:
    for wait in _WAITS:
        setattr(wait.owner, wait.name, _watched(wait, clock))
    _watch_asyncio(clock)


def _is_watched(frame: FrameType, clock: ScriptClock) -> bool:
    return clock.is_in_use and caller_of(frame) in (Caller.SCRIPT, Caller.LIBRARY)


def _watch_asyncio(clock: ScriptClock) -> None:
    sleep = asyncio.sleep
    # The seconds for which any task has slept. Tasks that sleep side by side count once.
    slept = 0.0

    @functools.wraps(sleep)
    async def sleep_and_note(delay: float, result: Any = None) -> Any:
        nonlocal slept
        frame = sys._getframe().f_back
        end = slept + delay
        await sleep(delay)
        if end > slept and frame and _is_watched(frame, clock):
            clock.note_timed_wait(frame, end - slept, has_timed_out=True)
            slept = end
        return result

    vars(asyncio)["sleep"] = sleep_and_note


def _timeout_of(wait: _Wait, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if wait.position is None:
        return arguments[0].gettimeout()
    return arguments[wait.position] if len(arguments) > wait.position else options.get("timeout")


def _watched(wait: _Wait, clock: ScriptClock) -> Callable[..., Any]:
    own = getattr(wait.owner, wait.name)

    @functools.wraps(own)
    def wait_and_note(*arguments: Any, **options: Any) -> Any:
        seconds = _timeout_of(wait, arguments, options)
        frame = sys._getframe().f_back
        if not (seconds and frame and _is_watched(frame, clock)):
            return own(*arguments, **options)
        try:
            result = own(*arguments, **options)
        except _TIMED_OUT:
            clock.note_timed_wait(frame, seconds, has_timed_out=True)
            raise
        clock.note_timed_wait(frame, seconds, has_timed_out=wait.has_timed_out(result, arguments))
        return result

    return wait_and_note
