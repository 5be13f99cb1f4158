"""Reaches a compose project's orchestrator from the host, through the docker command."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import NamedTuple

from fabriclab.core.errors import FabricError
from fabriclab.runtime.ipc.keys import Key, parse_key

SERVICE = "orchestrator"
CONTROL_PORT = 7400
WORKERS_PORT = 7401
METRICS_PORT = 7402
# These two paths are inside the image.
STATE_FOLDER = "/var/lib/fabriclab"
WORKER_KEY_FOLDER = "/run/fabriclab"

# Every container, network and volume of ours has this label. A project's name cannot tell ours from others,
# since it is only the name of its folder.
OWN_LABEL = "fabriclab.cluster"

_LABEL = "com.docker.compose"


def _docker(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["docker", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise FabricError(
            f"a compose project is reached through docker, which cannot be run: {error.strerror}"
        ) from None
    if done.returncode:
        raise FabricError(f"docker {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _filters(*compose_labels: str) -> list[str]:
    """Docker's flags that select what has our label and these labels of compose."""
    labels = [OWN_LABEL, *(f"{_LABEL}.{label}" for label in compose_labels)]
    return [f"--filter=label={label}" for label in labels]


def orchestrator_of(project: Path) -> str | None:
    """The id of the orchestrator's container, if it is running."""
    found = _docker("ps", "-q", *_filters(f"project.working_dir={project}", f"service={SERVICE}"))
    return next(iter(found.split()), None)


def control_address(container: str) -> str:
    return _docker("port", container, str(CONTROL_PORT)).split()[0]


def admin_key(container: str) -> Key:
    """Reads the key out of the container, as anyone who may use Docker can. It is never written to disk."""
    path = f"{STATE_FOLDER}/default/keys/admin.key"
    return parse_key(_docker("exec", container, "cat", path).encode(), path)


class Project(NamedTuple):
    # Compose's names for it. There are several if it was brought up under several.
    names: set[str]
    # The container, whether it runs or not.
    orchestrator: str | None


def project_in(folder: Path) -> Project:
    columns = [f'{{{{.Label "{_LABEL}.{label}"}}}}' for label in ("project", "service")]
    found = _docker(
        "ps", "-a", *_filters(f"project.working_dir={folder}"), "--format", " ".join([*columns, "{{.ID}}"])
    )
    # Each row has a container's project, its service and its id.
    rows = [line.split() for line in found.splitlines()]
    orchestrator = next((row[-1] for row in rows if SERVICE in row[1:2]), None)
    return Project({row[0] for row in rows}, orchestrator)


def copy_out(container: str, name: str, target: Path) -> bool:
    """Copies a part of the cluster's folder. False if there is no such part."""
    try:
        _docker("cp", f"{container}:{STATE_FOLDER}/default/{name}", str(target))
    except FabricError as error:
        # Docker's two wordings, of which the second is the older.
        if "Could not find the file" in str(error) or "No such container:path" in str(error):
            return False
        raise
    return True


def remove(project: Project) -> None:
    """As `docker compose down --volumes` does."""
    for name in project.names:
        for kind, listing, removing in (
            ("container", ["-a"], ["-f"]),
            ("network", [], []),
            ("volume", [], []),
        ):
            if parts := _docker(kind, "ls", "-q", *listing, *_filters(f"project={name}")).split():
                _docker(kind, "rm", *removing, *parts)
