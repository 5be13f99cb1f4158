"""Lets any thread wake one that polls."""

import contextlib
import socket


class Wakeup:
    def __init__(self) -> None:
        self._ear, self._pull = socket.socketpair()
        # Readable from a `ring` until the next `silence`.
        self.descriptor = self._ear.fileno()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._pull.send(b"!", socket.MSG_DONTWAIT)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._ear.recv(4096, socket.MSG_DONTWAIT)
