"""A rank's line to its xPU. Calls are sent only when the rank stands still, so their times repeat."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec

from fabriclab.core.units import MS, US
from fabriclab.nodes.script.messages import LENGTH, Done, Exit, Launch, TorchCall, Turn, framed

T = TypeVar("T")
# Takes a call's result, and gives what tells the script.
Listener = Callable[[Done], Callable[[], None]]

_SECONDS_FOR_OTHERS = 0.005
_TURNS_FOR_CALLERS = 6000
_TURNS_FOR_STRANGERS = 400


class Line:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._unsent: list[TorchCall] = []
        # By number, oldest first: who hears of each call's end.
        self.pending: dict[int, Listener] = {}
        self.operations = 0
        self.has_heard_of_a_failure = False
        self.has_optimiser = False
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.launch = self._read(Launch)

    @property
    def is_ours(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def start(self, on_done: Listener, **fields: Any) -> int:
        if not self.is_ours:
            raise RuntimeError("only a rank's own process can use the fabric, and this is one that it forked")
        with self._lock:
            self._unsent.append(TorchCall(number := next(self._numbers), self.operations, **fields))
            self.pending[number] = on_done
            self._callers.add(threading.current_thread())
        return number

    def wait(self, numbers: Collection[int], patience: int | None = None) -> None:
        """For the first of these calls. Other threads get turns meanwhile, since it may need theirs."""
        for turn in itertools.count():
            with self._lock:
                if not self.pending.keys() >= set(numbers):
                    return
                self._stand_still(awaited=list(numbers), patience=patience or self._share_of_time(turn))
                if patience or not self.pending.keys() >= set(numbers):
                    return
            time.sleep(_SECONDS_FOR_OTHERS)

    def _share_of_time(self, turn: int) -> int | None:
        """In the end there is no limit, so that the fabric can say why nothing happens."""
        others = [each for each in threading.enumerate() if each is not threading.current_thread()]
        if self._callers.intersection(others):
            return min(10 * US << min(turn, 10), MS) if turn < _TURNS_FOR_CALLERS else None
        # One that has never called seldom will, so its presence must not show in the times.
        return 100 * MS if turn < _TURNS_FOR_STRANGERS and not all(each.daemon for each in others) else None

    def end_step(self) -> None:
        if self.is_ours:
            with self._lock:
                self._stand_still(ends_step=True)

    def exit(self, how: Exit) -> None:
        how.has_heard_of_a_failure = self.has_heard_of_a_failure
        self._send(exit=how)
        self._reader.close()
        self._socket.close()

    def _send(self, **why: Any) -> None:
        calls = self._unsent
        self._unsent = []
        self._socket.sendall(framed(Turn(self.operations, calls, has_optimiser=self.has_optimiser, **why)))

    def _stand_still(self, **why: Any) -> None:
        self._send(**why)
        # All have their results before any callback runs, since one may wait for another.
        ended = [self.pending.pop(done.number)(done) for done in self._read(list[Done])]
        for announce in ended:
            announce()

    def _read(self, kind: type[T]) -> T:
        head = self._reader.read(LENGTH.size)
        if len(head) < LENGTH.size:
            sys.stderr.write("fabriclab has gone, so this rank ends\n")
            os._exit(1)
        return msgspec.msgpack.decode(self._reader.read(LENGTH.unpack(head)[0]), type=kind)
