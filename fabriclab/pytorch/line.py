"""A rank's line to its xPU. Calls are sent only when the rank stands still, so their times repeat."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from fabriclab.nodes.script.messages import LENGTH, Call, Done, Exit, Launch, Turn, framed

T = TypeVar("T")
# Takes a call's result, and gives what tells the script.
Listener = Callable[[Done], Callable[[], None]]


class Line:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._numbers = itertools.count()
        self._unsent: list[Call] = []
        # By number, oldest first: who hears of each call's end.
        self.pending: dict[int, Listener] = {}
        self.operations = 0
        self.launch = self._read(Launch)

    @property
    def is_ours(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def start(self, on_done: Listener, **fields: Any) -> int:
        if not self.is_ours:
            raise RuntimeError("only a rank's own process can use the fabric, and this is one that it forked")
        with self._lock:
            self._unsent.append(Call(number := next(self._numbers), self.operations, **fields))
            self.pending[number] = on_done
        return number

    def wait(self, number: int, patience: int | None = None) -> None:
        with self._lock:
            if number in self.pending:
                self._stand_still(awaited=[number], patience=patience)

    def wait_for_any(self) -> None:
        with self._lock:
            self._stand_still(awaited=list(self.pending))

    def end_step(self) -> None:
        if self.is_ours:
            with self._lock:
                self._stand_still(ends_step=True)

    def exit(self, how: Exit) -> None:
        self._send(exit=how)
        self._reader.close()
        self._socket.close()

    def _send(self, **why: Any) -> None:
        calls, self._unsent = self._unsent, []
        self._socket.sendall(framed(Turn(self.operations, calls, **why)))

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
