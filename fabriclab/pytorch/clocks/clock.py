"""The clock that a script reads and sleeps by."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from fabriclab.core.units import MAX_TIME, MS, NS, SECOND, US
from fabriclab.pytorch.clocks.callers import is_in_a_loop
from fabriclab.pytorch.clocks.helpers import Helpers, is_main_thread
from fabriclab.pytorch.xpu_connection import XpuConnection

# So many looks at the clock or at a file are free while no time passes. More are taken for a spin.
_FREE_LOOKS = 1000
# Each look of a spin takes a microsecond, and one more after every so many, so that a long spin ends soon.
_LOOKS_FOR_EACH_MICROSECOND = 10_000
# A spin takes a turn each time that it has grown by this share of its length.
_SHARE_OF_A_SPIN = 100
# These are in seconds of wall time. One sleep waits at most this long for a helper.
_LONGEST_WAIT_FOR_A_HELPER = 10.0
_LOOK_AT_A_HELPER = 0.002
_LONGEST_GAP_IN_A_SPIN = 10.0
# After so long, the holder of a file lock may be waiting for the clock.
_PATIENCE_WITH_A_LOCK = 10.0


class Dial:
    """A clock's face. It never shows the same time twice, so that no interval is zero."""

    def __init__(self, origin_seconds: int) -> None:
        self._origin_ns = origin_seconds * (SECOND // NS)
        self._shown_ns = 0
        self._ahead_ns = 0

    def peek_ns(self, now_ps: int) -> int:
        return self._origin_ns + now_ps // NS + self._ahead_ns

    def read_ns(self, now_ps: int, tick_ns: int) -> int:
        # The ticks move this face alone, so that reading a clock does not change the run.
        self._ahead_ns += max(0, self._shown_ns + tick_ns - self.peek_ns(now_ps))
        self._shown_ns = self.peek_ns(now_ps)
        return self._shown_ns


class _Poll(NamedTuple):
    """The script has asked whether a child or thread has ended, and it had not."""

    file: str
    has_ended: Callable[[], bool]


class _Looks(threading.local):
    # Whether the thread has looked for a file in vain since it last slept.
    has_missed_a_file = False


class ScriptClock:
    def __init__(self, xpu: XpuConnection) -> None:
        self.helpers = Helpers(xpu)
        self._xpu = xpu
        self._is_forked = False
        os.register_at_fork(after_in_child=self._note_fork)
        self._looks = _Looks()
        # The time of a spin, or of sleeps that waited for a helper, which the xPU has yet to hear of.
        self._spun_ps = 0
        self._owed_ps = 0
        self._has_shown_what_is_owed = False
        # Sleeps that the script's clocks have shown, and for which the job was not charged.
        self._forgiven_ps = 0
        self._poll: _Poll | None = None
        # The places in the script at which a wait has timed out since the last call.
        self._timed_out_at: set[tuple[CodeType, int]] = set()
        # The timeouts that have passed there again. They count only if the script reads the clock.
        self._timed_out_ps = 0
        self._spin_at = -1
        self._spin_looks = 0
        self._spin_ps = 0
        # In wall time: how long the script has been in its spin, turns aside, and when it last looked.
        self._spin_seconds = 0.0
        self._looked_at = 0.0
        self._lock_wait = 0.0, 0.0

    def _note_fork(self) -> None:
        self._is_forked = True

    @property
    def is_in_use(self) -> bool:
        return not self._is_forked and not sys.is_finalizing()

    def read_ns(self, dial: Dial, tick_ns: int, *, may_spin: bool) -> int:
        if not is_main_thread():
            # What another thread does must leave no trace in what the main one reads.
            own = self.helpers.own
            own.time_ps = max(own.time_ps + tick_ns * NS, self._shown_ps)
            return dial.peek_ns(own.time_ps)
        if may_spin:
            self._forgiven_ps += self._timed_out_ps
            self._timed_out_ps = 0
            self._look()
        if self._owed_ps:
            self._has_shown_what_is_owed = True
        return dial.read_ns(self._shown_ps, tick_ns)

    @property
    def _shown_ps(self) -> int:
        return self._xpu.now_ps + self._spun_ps + self._owed_ps + self._forgiven_ps

    def _look(self) -> None:
        """Lets time pass in a loop that does nothing but look."""
        if self._xpu.now_ps != self._spin_at:
            self._spin_looks = self._spin_ps = 0
            self._spin_seconds = 0.0
        else:
            self._end_a_slow_spin()
        self._spin_looks += 1
        if self._spin_looks > _FREE_LOOKS:
            step = min((1 + self._spin_looks // _LOOKS_FOR_EACH_MICROSECOND) * US, MS)
            self._spin_ps += step
            self._spun_ps += step
            if self._spun_ps * _SHARE_OF_A_SPIN >= self._spin_ps:
                self.catch_up()
        self._spin_at = self._xpu.now_ps
        self._looked_at = time.monotonic()

    def _end_a_slow_spin(self) -> None:
        """A spin takes turns, so its xPU would never find that the rank has stalled."""
        # A suspended run shows as one long gap, which is no stall.
        self._spin_seconds += min(time.monotonic() - self._looked_at, _LONGEST_GAP_IN_A_SPIN)
        limit = self._xpu.launch.stall_seconds
        if self._spin_looks > _FREE_LOOKS and self._spin_seconds > limit:
            raise RuntimeError(
                f"the script has only looked at the clock or for a file for {limit:g} s of wall time; "
                "if it waits for a deadline, add a time.sleep or give --host-clock, "
                "and if it is only slow, raise --stall-limit"
            )

    def note_missing_file(self, *, is_the_same_again: bool) -> None:
        self._looks.has_missed_a_file = True
        if is_the_same_again:
            self.note_look_again()

    def note_look_again(self) -> None:
        if is_main_thread():
            self._look()

    def note_timed_wait(self, caller: FrameType, seconds: float, *, has_timed_out: bool) -> None:
        """Whether such a wait times out may depend on the host, so the job is not charged for it.

        A loop that looks for a file between its waits is the exception, since the writer needs the clock.
        """
        ps = round(max(0.0, float(seconds)) * SECOND) if has_timed_out else 0
        if not is_main_thread():
            self.helpers.note_timeout_in_thread(ps)
            return
        place = caller.f_code, caller.f_lasti
        if not has_timed_out:
            if place in self._timed_out_at:
                self._timed_out_at.remove(place)
                self._timed_out_ps = 0
            return
        has_missed_a_file = self._take_missed_file()
        if has_missed_a_file:
            self.helpers.before_sleep(seconds, is_in_a_loop=True)
        if place not in self._timed_out_at:
            self._timed_out_at.add(place)
        elif has_missed_a_file:
            with self.helpers.main_sleeps():
                self._pass(ps)
        else:
            self._timed_out_ps += ps

    def _take_missed_file(self) -> bool:
        has_missed_a_file = self._looks.has_missed_a_file
        self._looks.has_missed_a_file = False
        return has_missed_a_file

    def note_poll(self, file: str, *, is_over: bool, has_ended: Callable[[], bool]) -> None:
        """The sleeps of a loop that has waited for a helper to its end are free, as the helper's work is."""
        if not is_over:
            self._poll = _Poll(file, has_ended)
            return
        if self._has_shown_what_is_owed:
            self._forgiven_ps += self._owed_ps
        self._owed_ps = 0
        self._has_shown_what_is_owed = False

    def catch_up(self) -> None:
        """Has the xPU spend the time that the script has spent by itself. Call it before any call."""
        if self.is_in_use and is_main_thread():
            self._poll = None
            self._timed_out_at.clear()
            self._timed_out_ps = 0
            if self._spun_ps or self._owed_ps:
                self._pass(0)

    def _pass(self, ps: int) -> None:
        ps += self._spun_ps + self._owed_ps
        self._spun_ps = self._owed_ps = 0
        self._has_shown_what_is_owed = False
        while ps > MAX_TIME:
            self._xpu.sleep(MAX_TIME)
            ps -= MAX_TIME
        self._xpu.sleep(ps)

    def sleep(self, seconds: float, caller: FrameType) -> None:
        if not 0 <= seconds < math.inf:
            # This raises the usual error.
            time.sleep(seconds)
        seconds = float(seconds)
        ps = round(seconds * SECOND)
        has_missed_a_file = self._take_missed_file()
        if not is_main_thread():
            self.helpers.sleep_in_thread(ps, waits_for_a_file=has_missed_a_file)
            return
        poll = self._poll
        self._poll = None
        if poll and poll.file == caller.f_code.co_filename and not has_missed_a_file:
            self._wait_for_helper(poll, seconds)
            self._owed_ps += ps
            return
        self.helpers.before_sleep(seconds, is_in_a_loop=has_missed_a_file or is_in_a_loop(caller))
        with self.helpers.main_sleeps():
            self._pass(ps)

    def _wait_for_helper(self, poll: _Poll, seconds: float) -> None:
        end = time.monotonic() + min(seconds, _LONGEST_WAIT_FOR_A_HELPER)
        with self.helpers.main_waits():
            while not poll.has_ended() and (left := end - time.monotonic()) > 0:
                time.sleep(min(left, _LOOK_AT_A_HELPER))

    def sleep_for_a_lock(self, seconds: float) -> None:
        """The holder of a library's lock is most often filling a cache, which takes wall time alone."""
        first, last = self._lock_wait
        if time.monotonic() - last > 1:
            first = time.monotonic()
        time.sleep(seconds)
        if is_main_thread() and time.monotonic() - first > _PATIENCE_WITH_A_LOCK:
            self._pass(round(seconds * SECOND))
        self._lock_wait = first, time.monotonic()
