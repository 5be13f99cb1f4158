"""What `logs`, `export`, `diagnose` and `report` ask of a cluster, or of its record once it is down."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fabriclab.cli.shared.connecting import connect
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.archive import Archive
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.disclosure import entry_for, job_for, observed_for
from fabriclab.orchestrator.cluster.messages import (
    GetJob,
    GetLogs,
    GetObservation,
    JobView,
    LogEntry,
    Observed,
    Question,
)
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.runtime.ipc.keys import CLIENT_ROLES, read_key

T = TypeVar("T")


def log_of(**where: str | None) -> list[LogEntry]:
    def recall(archive: Archive, role: str) -> list[LogEntry]:
        return [entry_for(role, line) for line in archive.lines()]

    return _ask(GetLogs(0), list[LogEntry], recall, **where)


def job_of(number: int | None, **where: str | None) -> JobView:
    def recall(archive: Archive, role: str) -> JobView:
        return job_for(role, archive.job(number))

    return _ask(GetJob(number, whole=True), JobView, recall, **where)


def latest_seen(**where: str | None) -> Observed:
    def recall(archive: Archive, role: str) -> Observed:
        return observed_for(role, archive.latest_seen())

    return _ask(GetObservation(), Observed, recall, **where)


def _ask(
    question: Question,
    kind: type[T],
    recall: Callable[[Archive, str], T],
    cluster: str | None,
    key: str | None,
    address: str | None,
) -> T:
    try:
        with connect(cluster, key, address) as client:
            return client.ask(question, kind)
    except NotUp:
        if address or not StateDir(cluster).archive.exists():
            raise
    # Only the cluster's owner can read the record. With a key, they see what its role would.
    role = read_key(Path(key)).role if key else "admin"
    if role not in CLIENT_ROLES:
        raise ConfigError(f"{key}: is the {role} key; use a client's, or leave --key out")
    return recall(StateDir(cluster).archive, role)
