"""`fabriclab.connect`, and the `Cluster` that it gives.

The methods that need a topology or a job import those as they run, so that asking for a status stays quick.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.recalling import log_of
from fabriclab.api.cluster.status import StatusResult, statuses
from fabriclab.api.cluster.stopping import take_down
from fabriclab.api.cluster.waiting import until_ended
from fabriclab.api.cluster.wall import seconds_of
from fabriclab.api.keywords import (
    SubmitKeywords,
    optional_path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.model.job_options import JobOptions, PathName
from fabriclab.orchestrator.cluster.event_log import line_of
from fabriclab.orchestrator.cluster.messages import Cancel, ClearFaults, GetLogs, Inject, LogEntry
from fabriclab.orchestrator.results.result import Result, as_json

if TYPE_CHECKING:
    from fabriclab.api.cluster.exporting import ExportedJob
    from fabriclab.api.cluster.submitting import DetachedJob
    from fabriclab.api.diagnosing import DiagnoseResult
    from fabriclab.api.drilling import DrillResult, DrillSource
    from fabriclab.api.pages import ReportResult
    from fabriclab.api.path_reading import PathsResult

_SECONDS_BETWEEN_LOG_POLLS = 0.5


class ClusterJobKeywords(SubmitKeywords, JobOptions, total=False):
    out: PathName | None


@dataclass(kw_only=True, repr=False)
class LogsResult(CommandResult):
    _main_table = "entries"

    entries: list[LogEntry]


@dataclass(frozen=True)
class CancelledJob:
    job: int
    state: str
    steps: int

    def __str__(self) -> str:
        return f"job {self.job} {self.state}, after {self.steps:,} steps"


@takes()
def connect(
    cluster: PathName | None = None,
    *,
    key: PathName | None = None,
    address: str | None = None,
    listener: Listener = PYTHON,
) -> Cluster:
    """The cluster of this name or folder, or with `key` the one at `address`."""
    return Cluster(ClusterAccess.of(cluster, key, address, spell=listener.spell))


class Cluster:
    """A cluster that stays up, with a method for each of its commands.

    Each call makes its own connection, so there is nothing to close. `logs`, `export`, `diagnose` and
    `report` also work after the cluster has been taken down.
    """

    def __init__(self, access: ClusterAccess) -> None:
        self._access = access

    def __repr__(self) -> str:
        return f"Cluster({self._access.address or self._access.cluster or 'default'!r})"

    @takes(ClusterJobKeywords)
    def submit(
        self, drill: DrillSource | None = None, *, detach: bool = False, **options: Unpack[ClusterJobKeywords]
    ) -> Result | DrillResult | DetachedJob:
        """Runs a job or a drill after those that wait. One that fails gives a result whose `ok` is false."""
        from fabriclab.api.cluster.submitting import FinishedJob, submit_job

        ended = submit_job(self._access, drill, options, PYTHON, detach=detach)
        if not isinstance(ended, FinishedJob):
            return ended
        for warning in ended.outcome.result.warnings:
            PYTHON.on_warning(warning)
        return ended.outcome.result

    @takes()
    def fault(
        self, fault: str | Mapping[str, Any] | None = None, *, wall: str | None = None, clear: bool = False
    ) -> str:
        """Injects a fault, or with `clear` ends every live one. Gives the cluster's answer."""
        from fabriclab.orchestrator.topology.faults.entries import parse_fault
        from fabriclab.orchestrator.topology.firmware.images import embed_image

        spell = self._access.spell
        question: Inject | ClearFaults
        if clear and fault is None and not wall:
            question = ClearFaults()
        elif isinstance(fault, str | Mapping) and not clear:
            document = parse_fault(fault, "fault")
            # The cluster opens no file, so an image is read here, and its signature is sent.
            embed_image(document.data, document, (), [Path()])
            keys = as_json(document.data)
            question = Inject(keys, wall_seconds=None if wall is None else seconds_of(spell("wall"), wall))
        else:
            raise ConfigError(f"give either a FAULT, such as kill=sw0, or {spell('clear')}")
        with self._access.open() as client:
            return client.ask(question, str)

    @takes()
    def status(self) -> StatusResult:
        with contextlib.closing(statuses(self._access)) as upcoming:
            return next(upcoming)

    def watch(self) -> Iterator[StatusResult]:
        """The status every second, up to one that says that the cluster is not up."""
        return statuses(self._access)

    @takes()
    def cancel(self, job: int | None = None) -> CancelledJob:
        """Cancels a job, by default the one that is running, and waits until it has ended."""
        question = Cancel(_job_number(job))
        with self._access.open() as client:
            view = until_ended(client, client.ask(question, int), lambda _: None)
        return CancelledJob(view.number, view.state, view.steps)

    @takes()
    def logs(self) -> LogsResult:
        entries = log_of(self._access)
        return LogsResult(entries=entries, _lines=partial(map, line_of, entries))

    def follow(self) -> Iterator[LogEntry]:
        """The log's entries so far, and then each new one as it comes."""
        last = 0
        for entry in log_of(self._access):
            yield entry
            last = entry.number
        with self._access.open() as client:
            while True:
                time.sleep(_SECONDS_BETWEEN_LOG_POLLS)
                for entry in client.ask(GetLogs(last), list[LogEntry]):
                    yield entry
                    last = entry.number

    @takes()
    def export(self, job: int | None = None, *, out: PathName | None = None) -> ExportedJob:
        """Turns a job, by default the latest, and its faults into a drill that repeats it."""
        from fabriclab.api.cluster.exporting import export_job

        return export_job(self._access, _job_number(job), optional_path_text("out", out))

    @takes()
    def diagnose(self) -> DiagnoseResult:
        """Of the job that is running, or else of the latest."""
        from fabriclab.api.diagnosing import diagnose

        return diagnose(**self._access.keywords())

    @takes()
    def paths(self, *, flow: str | None = None) -> PathsResult:
        """Of the job that is running, or else of the latest."""
        from fabriclab.api.path_reading import paths

        return paths(flow=flow, **self._access.keywords())

    @takes()
    def report(self, *, out: PathName | None = None) -> ReportResult:
        """Of the job that is running, or else of the latest."""
        from fabriclab.api.pages import report

        return report(out=out, **self._access.keywords())

    @takes()
    def down(self, *, purge: bool = False) -> str:
        """Stops the cluster, and says what became of it. Its log and jobs are kept, unless `purge`."""
        return take_down(self._access, purge=purge)


def _job_number(job: object) -> int | None:
    with option("job"):
        return None if job is None else whole_number(job, 1, 2**62)
