"""The cluster's jobs: those that wait, the one that runs, and the latest that have ended."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.archive import JOBS_KEPT, RESULTS_KEPT, Archive
from fabriclab.orchestrator.cluster.messages import JobView, Submit
from fabriclab.runtime.ipc.handshake import own_version

_MAX_WAITING = 1000

QUEUED = "queued"
RUNNING = "running"
DONE = "done"
FAILED = "failed"
CANCELLED = "cancelled"


@dataclass
class ClusterJob:
    submitted: Submit
    what: str
    view: JobView
    # Both are in the cluster's virtual time.
    start: int | None = None
    end: int | None = None
    should_stop: bool = False

    @property
    def has_ended(self) -> bool:
        return self.view.state not in (QUEUED, RUNNING)


class JobQueue:
    """The main thread and the control thread share it, so every method takes its lock."""

    def __init__(self, archive: Archive) -> None:
        self.ended = 0
        self._lock = threading.Lock()
        self._records: dict[int, ClusterJob] = {}
        self._waiting: deque[ClusterJob] = deque()
        self._past: deque[ClusterJob] = deque()
        self._archive = archive
        # Numbers go on from those of earlier clusters in the same folder, whose jobs are still there.
        self._latest = archive.last_job()

    def add(self, submitted: Submit, what: str) -> ClusterJob:
        with self._lock:
            if len(self._waiting) >= _MAX_WAITING:
                raise ConfigError(f"{_MAX_WAITING:,} jobs are waiting already; wait, or cancel some")
            self._latest += 1
            view = JobView(
                self._latest, QUEUED, runs_user_code=submitted.job_set.runs_user_code, made_by=own_version()
            )
            record = ClusterJob(submitted, what, view)
            self._records[self._latest] = record
            self._waiting.append(record)
            return record

    def start_next(self) -> ClusterJob | None:
        with self._lock:
            if not self._waiting:
                return None
            self._waiting[0].view.state = RUNNING
            return self._waiting.popleft()

    def close(self, record: ClusterJob, state: str) -> None:
        with self._lock:
            self._close(record, state)

    def _close(self, record: ClusterJob, state: str) -> None:
        record.view.state = state
        self.ended += 1
        self._past.append(record)
        if len(self._past) > RESULTS_KEPT:
            old = self._past[-RESULTS_KEPT - 1].view
            old.outcome = None
            old.without_faults = None
        if len(self._past) > JOBS_KEPT:
            del self._records[self._past.popleft().view.number]

    def cancel(self, number: int | None) -> ClusterJob:
        with self._lock:
            record = self._first_unended() if number is None else self._find(number)
            if record.has_ended:
                raise ConfigError(f"job {number} has ended already")
            record.should_stop = True
            if record.view.state == QUEUED:
                self._waiting = deque(each for each in self._waiting if each is not record)
                self._close(record, CANCELLED)
            return record

    def view_of(self, number: int | None) -> JobView:
        """With None, the latest job that has started. A job of an earlier cluster comes from the archive."""
        with self._lock:
            if number is None:
                started = [each for each in self._records.values() if each.start is not None]
                record = started[-1] if started else None
            else:
                record = self._records.get(number)
        return record.view if record else self._archive.job(number)

    def _first_unended(self) -> ClusterJob:
        for record in self._records.values():
            if not record.has_ended:
                return record
        raise ConfigError("no job is running")

    def _find(self, number: int) -> ClusterJob:
        if number not in self._records:
            raise ConfigError(
                f"there is no job {number}; status lists the latest {JOBS_KEPT}, which are all that is kept"
            )
        return self._records[number]

    def all(self) -> list[ClusterJob]:
        with self._lock:
            return list(self._records.values())
