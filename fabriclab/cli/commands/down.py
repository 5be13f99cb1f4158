"""`fabriclab down`."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import time
from pathlib import Path

import click

from fabriclab.cli.render.streams import printable
from fabriclab.cli.shared.connecting import connect
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster import containers
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.messages import Down
from fabriclab.orchestrator.cluster.state_dir import StateDir

_SECONDS_TO_STOP = 60
_SECONDS_FOR_A_CONTAINER = 10


def take_down(cluster: str | None, key: str | None, address: str | None, purge: bool) -> None:
    if purge and address:
        raise ConfigError(
            "--purge: the record is on the cluster's own machine; run it there, without --address"
        )
    home = StateDir(cluster)
    if home.is_compose_project and not (key or address):
        was_up = _remove_project(home, keep_record=not purge)
    else:
        was_up = _ask_to_stop(cluster, key, address)
    if not address and not home.is_compose_project:
        _clear_once_ended(home)
    if purge:
        home.purge()
    click.echo(printable(f"the cluster '{address or home.name}' {'is down' if was_up else 'was not up'}"))
    if not address and home.archive.exists():
        flag = f" --cluster {shlex.quote(cluster)}" if cluster else ""
        kept = "its log and jobs are kept for logs, export, diagnose and report"
        click.echo(printable(f"{kept}; remove them with: fabriclab down --purge{flag}"))


def _ask_to_stop(cluster: str | None, key: str | None, address: str | None) -> bool:
    """False if it was not up."""
    try:
        with connect(cluster, key, address) as client:
            client.ask(Down(), type(None))
    except NotUp:
        if address:
            raise
        return False
    return True


def _clear_once_ended(home: StateDir) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while (card := home.info()) and not home.is_abandoned():
        if time.monotonic() > deadline:
            raise FabricError(f"the orchestrator (pid {card.pid}) has not stopped; a program may spin in it")
        time.sleep(0.02)
    home.clear()


def _remove_project(home: StateDir, keep_record: bool) -> bool:
    """False if there was nothing of it."""
    project = containers.project_in(home.folder)
    if keep_record and project.orchestrator:
        _let_it_stop(home)
        # The record is in a volume, which is about to go.
        try:
            with tempfile.TemporaryDirectory(prefix=".fabriclab-", dir=home.folder) as scratch:
                copy = Path(scratch, home.archive.folder.name)
                if containers.copy_out(project.orchestrator, copy.name, copy):
                    home.adopt_record(copy)
        except OSError as error:
            raise FabricError(
                f"{home.folder}: the cluster's record cannot be kept there: {error.strerror}; "
                "mend that, or give --purge"
            ) from None
    containers.remove(project)
    return bool(project.names)


def _let_it_stop(home: StateDir) -> None:
    """An orchestrator that stops in order adds the job that is running to its record."""
    with contextlib.suppress(FabricError):
        if _ask_to_stop(str(home.folder), None, None):
            deadline = time.monotonic() + _SECONDS_FOR_A_CONTAINER
            while containers.orchestrator_of(home.folder) and time.monotonic() < deadline:
                time.sleep(0.1)
