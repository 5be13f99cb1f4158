"""What `logs`, `export`, `diagnose` and `report` ask of a cluster, or of its record once it is down."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fabriclab.api.cluster.connecting import ClusterAccess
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


def log_of(access: ClusterAccess) -> list[LogEntry]:
    def recall(archive: Archive, role: str) -> list[LogEntry]:
        return [entry_for(role, line) for line in archive.lines()]

    return _ask(GetLogs(0), list[LogEntry], recall, access)


def job_of(number: int | None, access: ClusterAccess) -> JobView:
    def recall(archive: Archive, role: str) -> JobView:
        return job_for(role, archive.job(number))

    return _ask(GetJob(number, whole=True), JobView, recall, access)


def latest_seen(access: ClusterAccess) -> Observed:
    def recall(archive: Archive, role: str) -> Observed:
        return observed_for(role, archive.latest_seen())

    return _ask(GetObservation(), Observed, recall, access)


def _ask(
    question: Question,
    kind: type[T],
    recall: Callable[[Archive, str], T],
    access: ClusterAccess,
) -> T:
    try:
        with access.open() as client:
            return client.ask(question, kind)
    except NotUp:
        if access.address or not StateDir(access.cluster).archive.exists():
            raise
    # Only the cluster's owner can read the record. With a key, they see what its role would.
    role = read_key(Path(access.key)).role if access.key else "admin"
    if role not in CLIENT_ROLES:
        raise ConfigError(f"{access.key}: is the {role} key; use a client's, or leave --key out")
    return recall(StateDir(access.cluster).archive, role)
