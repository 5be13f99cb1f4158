"""A rank's connection to its xPU.

The two take turns. The script's calls gather here while it runs, each stamped with its virtual time, and
are sent only when it stands still. The xPU then plays them out, so their times repeat.
"""

from __future__ import annotations

import itertools
import os
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec

from fabriclab.core.units import MS, US
from fabriclab.nodes.script.messages import (
    LENGTH,
    Done,
    Exit,
    Launch,
    Regrouping,
    TorchCall,
    Turn,
    Wake,
    World,
    framed,
)
from fabriclab.pytorch.timeline import Task, Timeline

T = TypeVar("T")
# Takes in a call's result, and gives a function that then tells the script.
Listener = Callable[[Done], Callable[[], None]]

# A thread that waits lets the others run for this long, in wall time, between its turns.
_SECONDS_FOR_OTHERS = 0.005
# While another thread has made calls, a turn starts at this much virtual time, and doubles up to a limit.
_FIRST_TURN_AMONG_CALLERS = 10 * US
_LONGEST_TURN_AMONG_CALLERS = MS
_MOST_DOUBLINGS = 10
_TURNS_AMONG_CALLERS = 6000
# A thread that has never called seldom will, so its presence must not show in the times. Turns are then long.
_TURN_AMONG_OTHERS = 100 * MS
_TURNS_AMONG_OTHERS = 400


class XpuConnection:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._owed: deque[Task] = deque()
        self._unsent: list[TorchCall] = []
        # By number, oldest first: who hears of each call's end.
        self.pending: dict[int, Listener] = {}
        self.operations = 0
        self.has_heard_of_a_failure = False
        self.has_optimiser = False
        # Spends the time that the script's clock has let pass by itself. It comes before a call or a step.
        self.catch_up: Callable[[], None] = lambda: None
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.launch = self._read(Launch)
        self.timeline = Timeline(self.launch.start_ps, self.launch.compute_rate, lambda: self.operations)
        self._set_pace(self.launch.start_ps, self.launch.outlook)
        self._lock = self.timeline.lock
        # The time of the xPU's latest message.
        self.heard_ps = self.launch.start_ps

    @property
    def now_ps(self) -> int:
        """The rank's virtual time, with what it has computed since it was woken."""
        return self.timeline.now_ps

    def sleep(self, ps: int) -> None:
        """Stands still for this long, and at least for the time that a rank takes to react. Calls go on."""
        if self.is_ours:
            with self._lock:
                self._stand_still(sleep_ps=ps)

    @property
    def is_ours(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    @property
    def has_used_the_fabric(self) -> bool:
        return bool(self._callers)

    def start(self, on_done: Listener, **fields: Any) -> int:
        """Starts a call that is on no stream and stays off the fabric, and gives its number."""
        with self._lock:
            number = self.reserve(on_done, is_on_fabric=False)
            self.release(number, self.now_ps, **fields)
        return number

    def reserve(self, on_done: Listener, *, is_on_fabric: bool = True) -> int:
        """Gives the number of a call, which can be waited for even before it is released."""
        if not self.is_ours:
            raise RuntimeError("only a rank's own process can use the fabric, and this is one that it forked")
        with self._lock:
            number = next(self._numbers)
            self.pending[number] = on_done
            if is_on_fabric:
                self._callers.add(threading.current_thread())
        return number

    def release(self, number: int, start_ps: int, **fields: Any) -> None:
        self._unsent.append(TorchCall(number, start_ps, **fields))

    def wait(self, numbers: Collection[int], timeout_ps: int | None = None) -> None:
        """Waits for the first of these calls to end. Other threads get turns, since it may need theirs."""
        for turn in itertools.count():
            with self._lock:
                if self._has_any_ended(numbers):
                    return
                self._stand_still(awaited=list(numbers), timeout_ps=timeout_ps or self._length_of(turn))
                if timeout_ps or self._has_any_ended(numbers):
                    return
            time.sleep(_SECONDS_FOR_OTHERS)

    def wait_for(self, task: Task) -> None:
        """Waits until the task's end is known."""
        while True:
            with self._lock:
                if task.end_ps is not None:
                    return
                number = task.call_to_wait_for()
            self.wait([number])

    def owe(self, task: Task) -> None:
        """A clean exit waits for this task."""
        while self._owed and self._owed[0].end_ps is not None:
            self._owed.popleft()
        self._owed.append(task)

    def _has_any_ended(self, numbers: Collection[int]) -> bool:
        return any(number not in self.pending for number in numbers)

    def _length_of(self, turn: int) -> int | None:
        """The virtual time for which a waiting thread lets the fabric run, before the other threads do.

        In the end there is no limit, so that the fabric can say why nothing happens.
        """
        others = [each for each in threading.enumerate() if each is not threading.current_thread()]
        if self._callers.intersection(others):
            if turn >= _TURNS_AMONG_CALLERS:
                return None
            return min(_FIRST_TURN_AMONG_CALLERS << min(turn, _MOST_DOUBLINGS), _LONGEST_TURN_AMONG_CALLERS)
        if turn >= _TURNS_AMONG_OTHERS or all(thread.daemon for thread in others):
            return None
        return _TURN_AMONG_OTHERS

    def regroup(self, request: Regrouping) -> World | None:
        """Only a meeting has an answer."""
        with self._lock:
            return self._stand_still(regrouping=request).world

    def end_step(self) -> None:
        if self.is_ours:
            self.catch_up()
            with self._lock:
                self._stand_still(ends_step=True)

    def exit(self, how: Exit) -> None:
        while self._owed and not how.kind:
            self.wait_for(self._owed.popleft())
        how.has_heard_of_a_failure = self.has_heard_of_a_failure
        self._send(exit=how)
        self._reader.close()
        self._socket.close()

    def _send(self, **why: Any) -> None:
        calls = self._unsent
        self._unsent = []
        turn = Turn(
            self.now_ps,
            calls,
            computing_until_ps=self.timeline.computing_until_ps,
            watched=sorted(self.timeline.watched),
            has_optimiser=self.has_optimiser,
            **why,
        )
        self._socket.sendall(framed(turn))

    def _stand_still(self, **why: Any) -> Wake:
        self._send(**why)
        # All have their results before any callback runs, since one may wait for another.
        announcements = []
        while True:
            wake = self._read(Wake)
            self.heard_ps = wake.now_ps
            with self.timeline.catching_up():
                announcements += [self.pending.pop(done.number)(done) for done in wake.done]
            if not wake.is_aside:
                break
            self._send()
        self.timeline.reach(wake.now_ps, with_host=True)
        self._set_pace(wake.now_ps, wake.outlook)
        for announce in announcements:
            announce()
        return wake

    def _set_pace(self, time_ps: int, outlook: tuple[float, int]) -> None:
        if outlook != self.timeline.pace.outlook(time_ps):
            self.timeline.pace.set(time_ps, *outlook)

    def _read(self, kind: type[T]) -> T:
        head = self._reader.read(LENGTH.size)
        if len(head) < LENGTH.size:
            sys.stderr.write("fabriclab has gone, so this rank ends\n")
            os._exit(1)
        (length,) = LENGTH.unpack(head)
        return msgspec.msgpack.decode(self._reader.read(length), type=kind)
