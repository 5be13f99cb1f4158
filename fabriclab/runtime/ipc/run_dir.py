"""A run's private folder: its sockets, and the board on which workers show whose program is running."""

from __future__ import annotations

import mmap
import shutil
import struct
import tempfile
from pathlib import Path

# The rank plus 1, or 0 for none; and a count, which tells one long turn from many short ones.
_TURN = struct.Struct("<II")
# A socket's path may have 103 bytes on macOS, and our own part takes up to 39.
_LONGEST_PARENT = 64
# The orchestrator's life (see `sockets`). It can be fixed, since no other run's messages reach a private
# folder.
LOCAL_ORCHESTRATOR = 0


class RunDir:
    def __init__(self, path: str) -> None:
        self.path = path
        self.control_address = f"ipc://{path}/control"

    @classmethod
    def create(cls) -> RunDir:
        parent = tempfile.gettempdir()
        fits = len(parent.encode()) <= _LONGEST_PARENT
        return cls(tempfile.mkdtemp(prefix="fabriclab-", dir=parent if fits else "/tmp"))

    def worker_address(self, life: int) -> str:
        return f"ipc://{self.path}/{life}"

    def remove_socket(self, life: int) -> None:
        """A process that is killed leaves its socket behind."""
        Path(self.path, str(life)).unlink(missing_ok=True)

    def board(self, workers: int) -> Board:
        with Path(self.path, "board").open("a+b") as file:
            file.truncate(workers * _TURN.size)
            return Board(mmap.mmap(file.fileno(), 0))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class Board:
    """It is in shared memory, so it can be read while a worker is stuck, even in C."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._turns = 0

    def show(self, worker: int, rank: int | None) -> None:
        self._turns = (self._turns + 1) & 0xFFFFFFFF
        shown = 0 if rank is None else rank + 1
        _TURN.pack_into(self._memory, worker * _TURN.size, shown, self._turns)

    def read(self, worker: int) -> tuple[int | None, int]:
        shown, turns = _TURN.unpack_from(self._memory, worker * _TURN.size)
        rank = shown - 1 if shown else None
        return rank, turns

    def close(self) -> None:
        self._memory.close()
