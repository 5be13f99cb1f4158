"""Notices, in wall time, a worker that will never answer. Virtual time stands still meanwhile."""

from __future__ import annotations

import contextlib

import psutil

from fabriclab.core.errors import TimeLimit
from fabriclab.orchestrator.run.pool import WorkerFailed
from fabriclab.runtime.folder import Board

POLL_SECONDS = 0.25


class StallWatch:
    """Counts silent polls rather than seconds, so a suspended run or a sleeping laptop is no stall."""

    def __init__(
        self, board: Board, workers: dict[int, psutil.Process], names: list[str], seconds: float
    ) -> None:
        self._board = board
        self._workers = workers
        self._names = names
        self._seconds = seconds
        # Per worker: what it was last seen doing, and for how many polls.
        self._seen: dict[int, tuple[object, int]] = {}

    def check(self, late: set[int]) -> None:
        for worker in sorted(late):
            rank, turn = self._board.read(worker)
            doing = (turn, self._processor_time(worker) if rank is None else None)
            before, polls = self._seen.get(worker, (None, 0))
            self._seen[worker] = (doing, polls := polls + 1 if doing == before else 1)
            if polls * POLL_SECONDS < self._seconds:
                continue
            limit = f"{self._seconds:g} s of wall time"
            if rank is None:
                raise WorkerFailed(
                    TimeLimit(f"the process of {self._names[worker]} has done nothing for {limit}")
                )
            problem = f"rank {rank} has run for {limit} without awaiting"
            raise WorkerFailed(TimeLimit(f"{problem}; if it is only slow, raise --stall-limit"), rank)

    def _processor_time(self, worker: int) -> float:
        with contextlib.suppress(psutil.Error, KeyError):
            return sum(self._workers[worker].cpu_times()[:2])
        return 0
