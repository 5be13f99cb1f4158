"""Notices, in wall time, a local worker that will never answer. Virtual time stands still meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import psutil

from fabriclab.core.errors import TimeLimit
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.orchestrator.workers.supervisor import POLL_SECONDS
from fabriclab.runtime.ipc.run_dir import Board


class StallWatch:
    """Counts silent polls rather than seconds, so a suspended run or a sleeping laptop is no stall."""

    def __init__(self, board: Board, workers: dict[int, psutil.Process], seconds: float) -> None:
        self._board = board
        self._workers = workers
        self._seconds = seconds
        # Per worker: what it was last seen doing, and for how many polls.
        self._seen: dict[int, tuple[object, int]] = {}

    def suspects(self, late: Collection[int]) -> list[int]:
        """The workers that may be holding up a wait.

        One that a signal has stopped comes first even if it has answered, since it may owe the late ones a
        batch.
        """
        return list(filter(self._is_stopped, self._workers)) or sorted(late)

    def _is_stopped(self, worker: int) -> bool:
        with contextlib.suppress(psutil.Error, KeyError):
            return self._workers[worker].status() == psutil.STATUS_STOPPED
        return False

    def idle_for_too_long(self, worker: int) -> bool:
        """Raises `WorkerFailed` instead if a rank's program is what keeps the worker from answering."""
        rank, turn = self._board.read(worker)
        # Between programs, using the processor is progress. Inside one, only the end of its turn is.
        doing = (turn, self._processor_time(worker) if rank is None else None)
        before, polls = self._seen.get(worker, (None, 0))
        polls = polls + 1 if doing == before else 1
        self._seen[worker] = (doing, polls)
        if polls * POLL_SECONDS < self._seconds:
            return False
        if rank is None or self._is_stopped(worker):
            return True
        problem = f"rank {rank} has run for {self._seconds:g} s of wall time without awaiting"
        raise WorkerFailed(TimeLimit(f"{problem}; if it is only slow, raise --stall-limit"), rank)

    def _processor_time(self, worker: int) -> float:
        with contextlib.suppress(psutil.Error, KeyError):
            times = self._workers[worker].cpu_times()
            return times.user + times.system
        return 0
