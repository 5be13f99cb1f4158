"""Takes what programs print on a standing cluster, where nobody reads a worker's own output."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

_LONGEST_LINE = 2000
# UTF-8 takes up to four bytes for a character.
_LONGEST_LINE_BYTES = 4 * _LONGEST_LINE
_STREAMS = {1: "stdout", 2: "stderr"}


class StdoutCapture:
    def __init__(self, on_line: Callable[[int | None, str, str], None]) -> None:
        """`on_line` hears the rank, the stream's name and the text."""
        # Whose program has the processor.
        self.rank: int | None = None
        self._on_line = on_line
        # By rank and file descriptor: the start of a line.
        self._unfinished: dict[tuple[int | None, int], bytes] = {}

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        with contextlib.redirect_stdout(self._open(1)), contextlib.redirect_stderr(self._open(2)):
            yield

    def end_lines(self) -> None:
        """Called when the running rank has ended, perhaps without a last newline."""
        for descriptor in _STREAMS:
            if self._unfinished.get((self.rank, descriptor)):
                self._take(descriptor, b"\n")

    def _open(self, descriptor: int) -> io.TextIOWrapper[Any]:
        sink = _Sink(descriptor, self._take)
        return io.TextIOWrapper(sink, "utf-8", "backslashreplace", write_through=True)

    def _take(self, descriptor: int, data: bytes) -> None:
        place = self.rank, descriptor
        *lines, rest = (self._unfinished.get(place, b"") + data).split(b"\n")
        self._unfinished[place] = rest[:_LONGEST_LINE_BYTES]
        for line in lines:
            text = line[:_LONGEST_LINE_BYTES].decode(errors="backslashreplace")
            self._on_line(self.rank, _STREAMS[descriptor], text[:_LONGEST_LINE])


class _Sink(io.BufferedIOBase):
    def __init__(self, descriptor: int, take: Callable[[int, bytes], None]) -> None:
        self.name = f"<{_STREAMS[descriptor]}>"
        self._descriptor = descriptor
        self._take = take

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        whole = memoryview(data).tobytes()
        self._take(self._descriptor, whole)
        return len(whole)
