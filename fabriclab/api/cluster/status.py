"""A cluster's devices, links, jobs and counters."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.messages import GetStatus
from fabriclab.orchestrator.results.json_fields import only_with
from fabriclab.orchestrator.results.result import Counts, ErrorRecord

_SHOWN = 5
_DEVICES_SHOWN = 36
_PER_LINE = 6
_SECONDS_BETWEEN = 1
_WHEN_UP = only_with("pid")


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    state: str
    pid: int | None
    host: str | None
    firmware: str | None


@dataclass(frozen=True)
class LinkStatus:
    name: str
    state: str


@dataclass(frozen=True)
class JobStatus:
    id: int
    what: str
    state: str
    steps: int
    start_us: float | None
    end_us: float | None
    digest: str | None
    error: ErrorRecord | None


@dataclass(kw_only=True, repr=False)
class StatusResult(CommandResult):
    """A cluster that is not up has only a `state`, which is 'down' or 'dead', and an `error`."""

    _main_table = "jobs"

    cluster: str | None = field(default=None, metadata=_WHEN_UP)
    topology: str | None = field(default=None, metadata=_WHEN_UP)
    state: str
    error: str | None = field(default=None, metadata=only_with("error"))
    pid: int | None = field(default=None, metadata=_WHEN_UP)
    time_us: float = field(default=0, metadata=_WHEN_UP)
    virtual_us_per_s: float = field(default=0, metadata=_WHEN_UP)
    waiting_for: list[str] = field(default_factory=list, metadata=_WHEN_UP)
    manager: str | None = field(default=None, metadata=_WHEN_UP)
    devices: list[DeviceStatus] = field(default_factory=list, metadata=_WHEN_UP)
    links: list[LinkStatus] = field(default_factory=list, metadata=_WHEN_UP)
    faults: list[dict[str, Any]] = field(default_factory=list, metadata=_WHEN_UP)
    faults_of_every_job: list[dict[str, Any]] = field(default_factory=list, metadata=_WHEN_UP)
    without_faults: bool = field(default=False, metadata=_WHEN_UP)
    jobs: list[JobStatus] = field(default_factory=list, metadata=_WHEN_UP)
    jobs_ended: int = field(default=0, metadata=_WHEN_UP)
    counters: Counts = field(default_factory=Counts, metadata=_WHEN_UP)

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        return super().records(table) if self.error is None else []


def statuses(access: ClusterAccess) -> Generator[StatusResult]:
    """One at once and then one every second. The last says that the cluster is not up."""
    try:
        with access.open() as client:
            while True:
                yield _status_from(client.ask(GetStatus(), dict))
                time.sleep(_SECONDS_BETWEEN)
    except NotUp as absent:
        yield StatusResult(
            state=absent.state, error=str(absent), _lines=[row(absent.state, str(absent))].copy
        )


def _status_from(document: dict[str, Any]) -> StatusResult:
    for job in document["jobs"]:
        job["error"] = job["error"] and ErrorRecord(job["error"])
    document["devices"] = [DeviceStatus(**each) for each in document["devices"]]
    document["links"] = [LinkStatus(**each) for each in document["links"]]
    document["jobs"] = [JobStatus(**each) for each in document["jobs"]]
    document["counters"] = Counts(document["counters"])
    status = StatusResult(**document)
    status._lines = partial(_lines, status)
    return status


def _lines(status: StatusResult) -> Iterator[str]:
    yield row(status.state, f"the cluster '{status.cluster}': {status.topology}, pid {status.pid}")
    clock = f"{format_time(status.time_us * US)} virtual"
    if status.state == "running":
        clock += f", passing at {format_time(status.virtual_us_per_s * US)} a second"
    yield row("time", clock)
    if status.waiting_for:
        yield row("waiting", f"for {_some(status.waiting_for, _DEVICES_SHOWN)}")
    if status.manager == "dead":
        yield row("manager", "dead, so no routes change")
    yield row("devices", _states(status.devices))
    pids = [f"{each.name} {each.pid or '-'}" for each in status.devices[:_DEVICES_SHOWN]]
    for start in range(0, len(pids), _PER_LINE):
        cells = "".join(f"{each:<14} " for each in pids[start : start + _PER_LINE])
        yield row("" if start else "pids", cells.rstrip())
    for version in dict.fromkeys(filter(None, (each.firmware for each in status.devices))):
        names = [each.name for each in status.devices if each.firmware == version]
        yield row("firmware", f"{version} on {len(names):,} ({_some(names, _SHOWN)})")
    yield row("links", _states(status.links))
    for label, faults in (("every job", status.faults_of_every_job), ("fault", status.faults)):
        for fault in faults[:_SHOWN]:
            yield row(label, ", ".join(f"{name}={value}" for name, value in fault.items()))
    if status.without_faults:
        yield row("drill", "is in its run without faults, so none is in force just now")
    started = [job for job in status.jobs if job.state != "queued"]
    for job in started[-_SHOWN:]:
        error = f"; {job.error.type}" if job.error else ""
        yield row(f"job {job.id}", f"{job.state}, steps {job.steps:,}: {job.what}{error}")
    if queued := [str(job.id) for job in status.jobs if job.state == "queued"]:
        yield row("queued", _some(queued, _SHOWN))
    counted = [f"{name} {number:,}" for name, number in status.counters.items() if number]
    yield row("counters", ", ".join(counted) or "all 0")


def _states(parts: Sequence[DeviceStatus | LinkStatus]) -> str:
    """How many are in each state, with the names of those that are not up."""
    phrases = []
    for state, number in Counter(part.state for part in parts).most_common():
        names = [part.name for part in parts if part.state == state]
        which = "" if state == "up" else f" ({_some(names, _SHOWN)})"
        phrases.append(f"{number:,} {state}{which}")
    return "; ".join(phrases)


def _some(names: list[str], shown: int) -> str:
    if len(names) > shown:
        names = [*names[:shown], "..."]
    return ", ".join(names)
