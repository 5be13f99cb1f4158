"""Takes a cluster down, whether it is a process here or a compose project."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import time
from pathlib import Path

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster import containers
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.messages import Down
from fabriclab.orchestrator.cluster.state_dir import StateDir

_SECONDS_TO_STOP = 60
_SECONDS_FOR_A_CONTAINER = 10


def take_down(access: ClusterAccess, *, purge: bool) -> str:
    """Gives what a person is told."""
    address = access.address
    if purge and address:
        raise ConfigError(
            f"{access.spell('purge')}: the record is on the cluster's own machine; "
            f"run it there, without {access.spell('address')}"
        )
    state_dir = StateDir(access.cluster)
    if state_dir.is_compose_project and not (access.key or address):
        was_up = _remove_project(state_dir, keep_record=not purge)
    else:
        was_up = _ask_to_stop(access)
    if not address and not state_dir.is_compose_project:
        _clear_once_ended(state_dir)
    if purge:
        state_dir.purge()
    lines = [f"the cluster '{address or state_dir.name}' {'is down' if was_up else 'was not up'}"]
    if not address and state_dir.archive.exists():
        flag = f" --cluster {shlex.quote(access.cluster)}" if access.cluster else ""
        kept = "its log and jobs are kept for logs, export, diagnose and report"
        lines.append(f"{kept}; remove them with: fabriclab down --purge{flag}")
    return "\n".join(lines)


def _ask_to_stop(access: ClusterAccess) -> bool:
    """False if it was not up."""
    try:
        with access.open() as client:
            client.ask(Down(), type(None))
    except NotUp:
        if access.address:
            raise
        return False
    return True


def _clear_once_ended(state_dir: StateDir) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while (info := state_dir.info()) and not state_dir.is_abandoned():
        if time.monotonic() > deadline:
            raise FabricError(f"the orchestrator (pid {info.pid}) has not stopped; a program may spin in it")
        time.sleep(0.02)
    state_dir.clear()


def _remove_project(state_dir: StateDir, keep_record: bool) -> bool:
    """False if there was nothing of it."""
    project = containers.project_in(state_dir.folder)
    if keep_record and project.orchestrator:
        _let_it_stop(state_dir)
        # The record is in a volume, which is about to go.
        try:
            with tempfile.TemporaryDirectory(prefix=".fabriclab-", dir=state_dir.folder) as scratch:
                copy = Path(scratch, state_dir.archive.folder.name)
                if containers.copy_out(project.orchestrator, copy.name, copy):
                    state_dir.adopt_record(copy)
        except OSError as error:
            raise FabricError(
                f"{state_dir.folder}: the cluster's record cannot be kept there: {error.strerror}; "
                "mend that, or give --purge"
            ) from None
    containers.remove(project)
    return bool(project.names)


def _let_it_stop(state_dir: StateDir) -> None:
    """An orchestrator that stops in order adds the job that is running to its record."""
    with contextlib.suppress(FabricError):
        if _ask_to_stop(ClusterAccess(str(state_dir.folder))):
            deadline = time.monotonic() + _SECONDS_FOR_A_CONTAINER
            while containers.orchestrator_of(state_dir.folder) and time.monotonic() < deadline:
                time.sleep(0.1)
