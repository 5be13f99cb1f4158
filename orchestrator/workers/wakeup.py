"""An event that a thread can wait for in `poll`, together with its sockets. Any thread may set it."""

import contextlib
import socket


class Wakeup:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        # It is readable from a `set` until the next `clear`.
        self.descriptor = self._reader.fileno()

    def set(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"!", socket.MSG_DONTWAIT)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096, socket.MSG_DONTWAIT)
