"""A rank's other threads and its child processes, whose work takes wall time and no virtual time.

Only the main thread moves the clock. Before it sleeps, it lets these helpers do what they can, so that how
often a loop sleeps while it waits for one does not depend on the host's speed.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from fabriclab.core.units import SECOND
from fabriclab.pytorch.xpu_connection import XpuConnection

# All these are in seconds of wall time. A new child or thread gets this long to end, once.
_GRACE = 5.0
# A thread that has computed for this long on end is not waited for again.
_LONGEST_BUSY = 30.0
# A virtual clock that has stood for this long may be waiting for a thread.
_STANDSTILL = 5.0
_GLANCE = 0.0002
_LOOK = 0.02
# While a child lives on, each sleep in a loop takes up to this long, so that polls for it are not used up.
_PACE = 0.02
# A thread makes up for this many sleeps that fell within one of the main thread's.
_MOST_CATCHING_UP = 1000
_BLOCKING_MODULES = "threading", "selectors", "subprocess", "multiprocessing.popen_fork"
_IDLE_MODULES = ("concurrent.futures.thread",)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _module_at(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return str(frame.f_globals.get("__name__")) if frame else ""


def _is_running(thread: threading.Thread) -> bool:
    try:
        return psutil.Process(thread.native_id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    except psutil.Error:
        return False


class _Own(threading.local):
    # The time that a thread's sleeps have brought it to. It may be ahead of the rank's.
    time_ps = 0
    # The deadline from which it goes on, if a sleep of the main thread has carried the clock past that.
    woken_at: tuple[int, int] | None = None
    sleeps_made_up = 0


class Helpers:
    def __init__(self, xpu: XpuConnection) -> None:
        self.own = _Own()
        self._xpu = xpu
        self._children: list[subprocess.Popen[Any]] = []
        self._graced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ever_busy: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # The threads that wait for the clock, each with its deadline if it has one.
        self._sleepers: dict[threading.Thread, tuple[int | None, threading.Event]] = {}
        self._is_main_waiting = False
        # The virtual time at which the main thread now lets the others catch up.
        self._catching_up_at: int | None = None
        self._last_moved = xpu.now_ps, time.monotonic()
        self._note_children()

    def _note_children(self) -> None:
        start: Any = subprocess.Popen.__init__

        @functools.wraps(start)
        def start_and_note(child: Any, *arguments: Any, **options: Any) -> None:
            start(child, *arguments, **options)
            self._children = [*(each for each in self._children if each.returncode is None), child]

        subprocess.Popen.__init__ = start_and_note  # type: ignore[assignment, method-assign]

    # The main thread's side.

    @contextlib.contextmanager
    def main_waits(self) -> Iterator[None]:
        """Meanwhile the other threads sleep by the host's clock."""
        self._is_main_waiting = True
        try:
            yield
        finally:
            self._is_main_waiting = False

    def before_sleep(self, seconds: float, *, is_in_a_loop: bool) -> None:
        """A loop may be waiting for a new helper to end. A single sleep may be giving one time to start."""
        self._settle()
        new = [each for each in self._at_work() if each not in self._graced]
        end = time.monotonic() + (_GRACE if is_in_a_loop else min(seconds, _GRACE))
        while any(each in new for each in self._at_work()) and time.monotonic() < end:
            time.sleep(_LOOK / 10)
        if is_in_a_loop or seconds >= _GRACE:
            self._graced.update(each for each in self._at_work() if each in new)
        if is_in_a_loop and self._living_children():
            time.sleep(min(seconds, _PACE))

    def after_sleep(self) -> None:
        """Wakes the threads whose sleeps have ended, and lets them do what they woke for."""
        now = self._xpu.now_ps
        self._catching_up_at = now
        for thread, (deadline, alarm) in list(self._sleepers.items()):
            if deadline is not None and deadline <= now:
                self._sleepers.pop(thread, None)
                alarm.set()
        self._settle()
        self._catching_up_at = None

    def _living_children(self) -> list[Any]:
        """A data loader's workers are daemons, which nobody waits for."""
        forked = [each for each in multiprocessing.active_children() if not each.daemon]
        return [*forked, *(each for each in self._children if each.poll() is None)]

    def _awake_threads(self) -> list[threading.Thread]:
        return [
            thread
            for thread in threading.enumerate()
            if thread is not threading.main_thread() and not self._is_asleep(thread)
        ]

    def _is_asleep(self, thread: threading.Thread) -> bool:
        sleep = self._sleepers.get(thread)
        return sleep is not None and not sleep[1].is_set()

    def _at_work(self) -> list[Any]:
        threads = [each for each in self._awake_threads() if not each.daemon]
        return [
            *self._living_children(),
            *(each for each in threads if _module_at(each) not in _IDLE_MODULES),
        ]

    def _settle(self) -> None:
        """Waits until no thread computes. One that waits for the GIL shows only at the second glance."""
        end = time.monotonic() + _LONGEST_BUSY
        calm_glances = 0
        while calm_glances < 2 and (threads := set(self._awake_threads()).difference(self._ever_busy)):
            time.sleep(_GLANCE)
            busy = [each for each in threads if _is_running(each) or _module_at(each) == __name__]
            calm_glances = 0 if busy else calm_glances + 1
            if time.monotonic() > end:
                self._ever_busy.update(busy)

    # The other threads' side.

    def sleep_in_thread(self, ps: int, *, waits_for_a_file: bool) -> None:
        """It ends by the virtual clock, or by the host's if the main thread seems to wait for this one."""
        own = self.own
        now = self._xpu.now_ps
        start = now
        if (
            own.woken_at
            and own.woken_at[1] == self._catching_up_at
            and own.sleeps_made_up < _MOST_CATCHING_UP
        ):
            start = own.woken_at[0]
            own.sleeps_made_up += 1
        else:
            own.sleeps_made_up = 0
        deadline = start + ps
        host_deadline = time.monotonic() + ps / SECOND
        own.woken_at = None

        def is_over() -> bool:
            return self._xpu.now_ps >= deadline or (time.monotonic() >= host_deadline and self._is_needed())

        self._park(deadline, threading.Event(), is_over, every=min(ps / SECOND, _LOOK))
        if self._xpu.now_ps >= deadline:
            own.woken_at = deadline, self._xpu.now_ps
        elif waits_for_a_file and self._has_stood_still():
            # The rank that would write the file may need the clock to move.
            self._drive(lambda: self._xpu.sleep(ps))
        else:
            own.time_ps = max(own.time_ps, now) + ps

    def wait_in_thread(self, number: int, has_ended: threading.Event) -> None:
        """Waits for a call. The main thread's turns bring its end, unless that thread takes none."""
        while not has_ended.is_set():
            self._park(None, has_ended, self._is_needed, every=_LOOK)
            # A short turn at a time, since the main thread cannot take one meanwhile.
            if not has_ended.is_set():
                self._drive(lambda: self._xpu.wait([number], round(_LOOK * SECOND)))
                has_ended.wait(_LOOK)

    def _park(
        self, deadline: int | None, alarm: threading.Event, is_over: Callable[[], bool], *, every: float
    ) -> None:
        thread = threading.current_thread()
        if is_over():
            return
        self._sleepers[thread] = deadline, alarm
        try:
            while not alarm.wait(every) and not is_over():
                pass
        finally:
            self._sleepers.pop(thread, None)

    def _drive(self, take_turn: Callable[[], None]) -> None:
        """A thread's own turn is no sign that the main thread moves the clock again."""
        take_turn()
        self._last_moved = self._xpu.now_ps, self._last_moved[1]

    def _is_needed(self) -> bool:
        module = _module_at(threading.main_thread())
        return self._has_stood_still() or self._is_main_waiting or module in _BLOCKING_MODULES

    def _has_stood_still(self) -> bool:
        now = self._xpu.now_ps
        # In a turn, the main thread reads from its xPU's socket, and the clock is the other ranks' to move.
        if now != self._last_moved[0] or _module_at(threading.main_thread()) == "socket":
            self._last_moved = now, time.monotonic()
        return time.monotonic() - self._last_moved[1] > _STANDSTILL
