"""A rank's process, as its xPU sees it. Waiting for it takes wall time, and no virtual time."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from fabriclab.core import PACKAGE
from fabriclab.core.errors import ProgramError, TimeLimit, how_it_ended
from fabriclab.nodes.script.launcher import STDERR, STDOUT
from fabriclab.nodes.script.messages import LENGTH, Exit, Launch, Turn, Wake, framed
from fabriclab.nodes.script.output import RankOutput

_POLL_SECONDS = 0.2
# This code finds our copy of fabriclab, and leaves the script's own path as Python would make it.
_BOOT = """\
import sys
sys.path.insert(0, sys.argv[1])
import fabriclab
del sys.path[0]
from fabriclab.pytorch.rank import main
main(*map(int, sys.argv[2:4]))
"""
_decode = msgspec.msgpack.Decoder(Turn).decode


class RankProcess:
    def __init__(
        self,
        rank: int,
        *,
        folder: str,
        environment: dict[str, str],
        output: RankOutput,
        stall_seconds: float,
        on_poll: Callable[[], None],
    ) -> None:
        """A turn may take `stall_seconds`. `on_poll` is called now and then meanwhile."""
        self._rank = rank
        self._output = output
        self._stall_seconds = stall_seconds
        self._on_poll = on_poll
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        # The process watches its end of this pair, and exits when ours closes, even after a SIGKILL of ours.
        self._lifeline, watched = socket.socketpair()
        descriptors = theirs.fileno(), watched.fileno()
        words = str(PACKAGE.parent), *map(str, descriptors), f"fabriclab rank {rank}"
        with theirs, watched:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, *words],
                cwd=folder,
                env=environment,
                stdout=output.targets[STDOUT],
                stderr=output.targets[STDERR],
                pass_fds=descriptors,
                # A session of its own lets `close` kill its data loaders too.
                start_new_session=True,
            )
        self._polls = 0.0
        # Its latest turn, from when that was read until it is woken again.
        self._turn: Turn | None = None

    def wake(self, message: Launch | Wake) -> None:
        self._turn = None
        self._polls = 0
        unsent = memoryview(framed(message))
        # If it has died, the next turn says how.
        with contextlib.suppress(ConnectionError):
            while unsent:
                sent = self._polling(self._socket.send, unsent)
                unsent = unsent[sent:]

    def turn(self) -> Turn:
        """Waits until the process has ended its turn."""
        if self._turn is None:
            try:
                (length,) = LENGTH.unpack(self._read(LENGTH.size))
                self._turn = _decode(self._read(length))
            except ConnectionError:
                self._turn = self._last_turn()
            self._output.forward()
        return self._turn

    def _last_turn(self) -> Turn:
        """Stands for the turn of a process that exited without sending one, as with `os._exit`."""
        if status := self.wait():
            raise ProgramError(f"the process of rank {self._rank} {how_it_ended(status)}")
        return Turn(now_ps=0, calls=[], exit=Exit())

    def wait(self) -> int:
        """Waits for the process to exit, and gives its status."""
        while (status := self._status()) is None:
            time.sleep(_POLL_SECONDS / 10)
            self._count_poll(share=0.1)
        return status

    def _status(self) -> int | None:
        """None while it runs. It is left unreaped until `close`, so that no other process can get its pid."""
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        # As in `subprocess`, a negative status is the signal that killed it.
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        unread = memoryview(data)
        while unread:
            if not (count := self._polling(self._socket.recv_into, unread)):
                raise ConnectionError
            unread = unread[count:]
        return data

    def _polling(self, move: Callable[[memoryview], int], data: memoryview) -> int:
        """Repeats a send or a receive until it moves some bytes, or the process has died or stalled."""
        while True:
            # A child of the script may hold the socket open after the script has died.
            had_ended = self._status() is not None
            with contextlib.suppress(TimeoutError):
                return move(data)
            if had_ended:
                raise ConnectionError
            self._count_poll(share=1)

    def _count_poll(self, share: float) -> None:
        """Polls are counted, and not seconds, so that a suspended run or a sleeping laptop is no stall."""
        self._polls += share
        self._output.forward()
        self._on_poll()
        if self._polls * _POLL_SECONDS > self._stall_seconds:
            problem = (
                f"rank {self._rank} has run for {self._stall_seconds:g} s of wall time with no call or step"
            )
            raise TimeLimit(f"{problem}; if it is only slow, raise --stall-limit")

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._socket.close()
        self._lifeline.close()
        self._output.close()
