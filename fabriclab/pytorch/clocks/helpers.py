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
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from fabriclab.core.units import SECOND, US
from fabriclab.pytorch.xpu_connection import XpuConnection

# All these are in seconds of wall time. A new child or thread gets this long to end, once.
_GRACE = 5.0
# A thread that has computed for this long on end is not waited for again.
_LONGEST_BUSY = 30.0
# A virtual clock that has stood for this long may be waiting for a thread.
_STANDSTILL = 5.0
_GLANCE = 0.0002
# A thread that waits for the GIL seems to rest, but not for this long.
_CALM = 0.03
_LOOK = 0.02
# While a child lives on, each sleep in a loop takes up to this long, so that polls for it are not used up.
_PACE = 0.02
# A thread makes up for this many sleeps that fell within one of the main thread's.
_MOST_CATCHING_UP = 1000
# In virtual time, the first turn that a thread takes by itself while it waits on a store.
_FIRST_TURN = 100 * US
_BLOCKING_MODULES = (
    *("threading", "selectors", "subprocess", "multiprocessing.popen_fork"),
    # Its frame is the innermost while `select.select` blocks.
    "fabriclab.pytorch.clocks.timed_waits",
)
_IDLE_MODULES = ("concurrent.futures.thread",)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _module_at(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return str(frame.f_globals.get("__name__")) if frame else ""


def _place_of(thread: threading.Thread) -> object:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame and (frame.f_code, frame.f_lasti)


def _is_running(thread: threading.Thread) -> bool:
    try:
        return psutil.Process(thread.native_id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    except psutil.Error:
        return False


class _Own(threading.local):
    # The time that a thread's sleeps have brought it to. It may be ahead of the rank's.
    time_ps = 0
    # The deadline of its last sleep, and the time at which it woke. That may be much later.
    last_sleep = 0, -1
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
        self._is_main_asleep = False
        # Where each thread stood when all were last found to rest.
        self._resting_places: dict[int | None, object] = {}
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

    @contextlib.contextmanager
    def main_sleeps(self) -> Iterator[None]:
        """Afterwards it wakes the threads whose sleeps have ended, and lets them do what they woke for."""
        self._is_main_asleep = True
        try:
            yield
            for deadline, alarm in list(self._sleepers.values()):
                if deadline is not None and deadline <= self._xpu.now_ps:
                    alarm.set()
            self._settle()
        finally:
            self._is_main_asleep = False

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
        """Waits until no thread computes: none is running, and none has moved for a while."""
        start = last_moved = time.monotonic()
        places = self._resting_places
        patience = 0.0
        while threads := set(self._awake_threads()).difference(self._ever_busy):
            time.sleep(_GLANCE)
            now = time.monotonic()
            earlier = places
            places = {thread.ident: _place_of(thread) for thread in threads}
            busy = [
                thread
                for thread in threads
                if thread in self._sleepers
                or _is_running(thread)
                or places[thread.ident] != earlier.get(thread.ident)
            ]
            if busy:
                last_moved = now
                patience = _CALM
            elif now - last_moved >= patience:
                self._resting_places = places
                return
            if now - start > _LONGEST_BUSY:
                self._ever_busy.update(busy)

    # The other threads' side.

    def sleep_in_thread(self, ps: int, *, waits_for_a_file: bool) -> None:
        """It ends by the virtual clock, or by the host's if the main thread seems to wait for this one."""
        own = self.own
        now = self._xpu.now_ps
        last_deadline, woken_at = own.last_sleep
        is_catching_up = self._is_main_asleep and woken_at == now and own.sleeps_made_up < _MOST_CATCHING_UP
        own.sleeps_made_up = own.sleeps_made_up + 1 if is_catching_up else 0
        deadline = (last_deadline if is_catching_up else now) + ps
        host_deadline = time.monotonic() + ps / SECOND

        def is_over() -> bool:
            if self._xpu.now_ps >= deadline:
                # A main thread that sleeps wakes this one itself.
                return not self._is_main_asleep
            is_needed = self._has_stood_still() or self._is_main_blocked()
            return is_needed and time.monotonic() >= host_deadline

        if deadline > now:
            self._park(deadline, threading.Event(), is_over, every=min(ps / SECOND, _LOOK))
        elif not is_catching_up:
            # A sleep of no length gives the other threads their chance.
            time.sleep(0)
        if self._xpu.now_ps >= deadline:
            own.last_sleep = deadline, self._xpu.now_ps
        elif waits_for_a_file and self._has_stood_still():
            # The rank that would write the file may need the clock to move.
            self._drive(lambda: self._xpu.sleep(ps))
        else:
            own.time_ps = max(own.time_ps, now) + ps

    def note_timeout_in_thread(self, ps: int) -> None:
        """Only a thread that holds up the rank sees them pass, since a watchdog must not see a slow host."""
        if ps and self._has_stood_still() and self._is_main_blocked():
            self.own.time_ps += ps

    def wait_in_thread(self, number: int, has_ended: threading.Event) -> None:
        """Waits for a call. The main thread's turns bring its end, unless that thread takes none."""
        is_daemon = threading.current_thread().daemon

        def must_drive() -> bool:
            # A daemon most often watches for a key that never comes, and must leave the run's times alone.
            signs = self._is_main_blocked(), self._has_stood_still()
            return all(signs) if is_daemon else any(signs)

        turn_ps = _FIRST_TURN
        while not has_ended.is_set():
            self._park(None, has_ended, must_drive, every=_LOOK)
            # A short turn at a time, since the main thread cannot take one meanwhile.
            if not has_ended.is_set():
                self._drive(functools.partial(self._xpu.wait, [number], turn_ps))
                turn_ps = min(2 * turn_ps, SECOND)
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

    def _is_main_blocked(self) -> bool:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None or frame.f_globals.get("__name__") not in _BLOCKING_MODULES:
            return self._is_main_waiting
        # Starting a thread blocks only for a moment.
        return all(
            each.f_code is not threading.Thread.start.__code__ for each, _ in traceback.walk_stack(frame)
        )

    def _has_stood_still(self) -> bool:
        now = self._xpu.now_ps
        # In a turn, the main thread reads from its xPU's socket, and the clock is the other ranks' to move.
        if now != self._last_moved[0] or _module_at(threading.main_thread()) == "socket":
            self._last_moved = now, time.monotonic()
        return time.monotonic() - self._last_moved[1] > _STANDSTILL
