"""`fabriclab compose`."""

from __future__ import annotations

import shlex
from typing import Any

from fabriclab.api.cluster.starting import count_processes
from fabriclab.api.inputs import read_topology
from fabriclab.cli.shared.terminal import Terminal
from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import count
from fabriclab.orchestrator.cluster.compose import write_project
from fabriclab.orchestrator.records.folder import unused_folder

_MAX_CONTAINERS = 1000


def write_compose(topology: str, workers: str | None, out: str, **changes: Any) -> None:
    terminal = Terminal()
    fabric = read_topology(topology, changes, terminal)
    folder = unused_folder(out, terminal.spell)
    processes = count_processes(fabric, workers, least=1, name="--workers")
    if processes > _MAX_CONTAINERS:
        raise ConfigError(
            f"{processes:,} containers are over the limit of {_MAX_CONTAINERS:,}; use --workers"
        )
    assert folder
    write_project(folder, fabric, processes)
    terminal.say(f"wrote {count(processes + 1, 'service')} for {fabric.name}")
    terminal.say(f"next: cd {shlex.quote(out)} && docker compose up --detach --wait")
