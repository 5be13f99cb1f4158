"""`fabriclab.up`."""

from __future__ import annotations

import contextlib
import json
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from fabriclab.api.cluster.connecting import ClusterAccess, cluster_text
from fabriclab.api.cluster.ready_file import ready_file_of
from fabriclab.api.cluster.wall import address_of, seconds_of
from fabriclab.api.inputs import (
    read_topology,
)
from fabriclab.api.keywords import (
    Number,
    TopologyKeywords,
    as_list,
    optional_path_text,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.model.job_options import PathName, flags_of
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.daemon import ClusterOptions, serve_cluster
from fabriclab.orchestrator.cluster.messages import GetStatus
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.writing import require_writable
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.workers.limits import require_room
from fabriclab.runtime.process.lifetime import command_for, environment

# The exit status of a command that was given bad input.
_BAD_INPUT = 2


class StoppedWhileStarting(NotUp):
    """`down` came while the cluster still waited for its workers."""


@dataclass(kw_only=True, repr=False)
class UpResult(CommandResult):
    cluster: str
    folder: str
    pid: int
    address: str
    workers_address: str | None
    metrics: str | None


def count_processes(topology: Topology, workers: Number | None, *, least: int, name: str) -> int:
    devices = topology.wiring.devices
    with option(name):
        return devices if workers is None else min(devices, whole_number(workers, least, 10**9))


@takes(TopologyKeywords)
def up(
    topology: PathName,
    *,
    workers: Number | None = None,
    cluster: PathName | None = None,
    detach: bool = True,
    listen: str = "127.0.0.1:0",
    remote: str | None = None,
    metrics: str | None = None,
    worker_key: PathName | None = None,
    stall_limit: str = "30s",
    join_timeout: str = "5min",
    ready_file: PathName | None = None,
    listener: Listener = PYTHON,
    **changes: Unpack[TopologyKeywords],
) -> UpResult:
    """Brings up a cluster that outlives this process, for `connect`.

    With `detach` false it serves in this process instead, and returns only once it has been taken down.
    """
    topology = path_text("topology", topology)
    cluster = cluster_text(cluster)
    # The faults are read here and again for the cluster's process, which a generator would not allow.
    changes["faults"] = as_list(changes.get("faults"))
    fabric = read_topology(topology, changes, listener)
    state_dir = StateDir(cluster)
    join_address = None if remote is None else address_of(listener.spell("remote"), str(remote))
    options = ClusterOptions(
        processes=count_processes(
            fabric, workers, least=1 if join_address else 0, name=listener.spell("workers")
        ),
        listen=address_of(listener.spell("listen"), str(listen)),
        remote=join_address,
        stall_seconds=seconds_of(listener.spell("stall_limit"), stall_limit),
        join_seconds=seconds_of(listener.spell("join_timeout"), join_timeout),
        worker_key=Path(path_text("worker_key", worker_key)) if worker_key else None,
        metrics=None if metrics is None else address_of(listener.spell("metrics"), str(metrics)),
    )
    require_room(fabric.wiring, None, 0 if join_address else options.processes, listener.spell("workers"))
    if options.worker_key:
        with option(listener.spell("worker_key")):
            require_writable(options.worker_key, may_make_folders=False)
            state_dir.require_room_for_worker_key(options.worker_key)
    if join_address:
        _warn_if_out_of_reach(join_address, listener)
    ready = ready_file_of(listener.spell("ready_file"), optional_path_text("ready_file", ready_file))
    state_dir.require_free()
    announced: list[UpResult] = []

    def announce() -> None:
        announced.append(_result(state_dir, fabric, options, cluster))
        listener.on_result(announced[0])

    if detach:
        flags = {
            "workers": workers,
            "cluster": cluster,
            "listen": listen,
            "remote": remote,
            "metrics": metrics,
            "worker_key": worker_key,
            "stall_limit": stall_limit,
            "join_timeout": join_timeout,
            "ready_file": ready_file,
        }
        words = _topology_flags(changes)
        words += [f"{flags_of(name)[0]}={value}" for name, value in flags.items() if value is not None]
        _detach(state_dir, [*words, "--", topology], until_up=not join_address)
        announce()
    else:
        _serve(state_dir, fabric, options, ready, announce)
    if not announced:
        raise StoppedWhileStarting(f"the cluster '{state_dir.name}' was taken down before it was up", "down")
    return announced[0]


def _serve(
    state_dir: StateDir,
    fabric: Topology,
    options: ClusterOptions,
    ready: Path | None,
    announce: Callable[[], None],
) -> None:
    def on_up() -> None:
        announce()
        if ready:
            ready.touch()

    try:
        serve_cluster(state_dir, fabric, options, on_up)
    finally:
        if ready:
            ready.unlink(missing_ok=True)


def _topology_flags(changes: TopologyKeywords) -> list[str]:
    """The flags that say the same to the cluster's process. They read JSON, since that is YAML."""
    settings = changes.get("set")
    if isinstance(settings, Mapping):
        settings = [f"{key}={_as_yaml(value)}" for key, value in settings.items()]
    faults = [each if isinstance(each, str) else _as_yaml(each) for each in as_list(changes.get("faults"))]
    return [*(f"--set={each}" for each in as_list(settings)), *(f"--fault={each}" for each in faults)]


def _as_yaml(value: object) -> str:
    return json.dumps(as_json(Document.of(value, "set").data), ensure_ascii=False)


def _warn_if_out_of_reach(remote: str, listener: Listener) -> None:
    """Debian and Ubuntu resolve a machine's own name to 127.0.1.1."""
    host = remote.rpartition(":")[0]
    try:
        number = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return
    if host not in ("localhost", number) and number.startswith("127."):
        problem = f"{host} is {number} here, which no other machine can reach; give its address as a number"
        listener.on_warning(f"{listener.spell('remote')}: {problem}")


def _result(state_dir: StateDir, fabric: Topology, options: ClusterOptions, named: str | None) -> UpResult:
    info = state_dir.info()
    assert info
    workers = count(options.processes, "worker")
    if info.workers_address:
        workers += f", which join at {info.workers_address}"
    lines = [f"the cluster '{state_dir.name}' is up at {info.address}: {fabric.name} in {workers}"]
    if fabric.controller:
        lines.append(f"its jobs run the congestion controller in {fabric.controller.path}")
    if info.metrics:
        lines.append(f"its metrics are at {info.metrics}")
    flag = f" --cluster {shlex.quote(named)}" if named else ""
    lines.append(f"next: fabriclab submit{flag}; fabriclab status{flag}; fabriclab down{flag}")
    return UpResult(
        cluster=state_dir.name,
        folder=str(state_dir.folder),
        pid=info.pid,
        address=info.address,
        workers_address=info.workers_address,
        metrics=info.metrics,
        _lines=lines.copy,
    )


def _detach(state_dir: StateDir, words: list[str], until_up: bool) -> None:
    with state_dir.open_log() as log:
        earlier = log.tell()
        command = [*command_for("fabriclab"), "up", *words]
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment(),
            start_new_session=True,
        )
    try:
        while child.poll() is None:
            if (info := state_dir.info()) and info.pid == child.pid:
                with contextlib.suppress(NotUp), ClusterAccess(str(state_dir.folder)).open() as client:
                    if not until_up or client.ask(GetStatus(), dict)["state"] != "starting":
                        # It is meant to outlive us, so there is nothing to warn of.
                        child.returncode = 0
                        return
            time.sleep(0.05)
    except BaseException:
        child.terminate()
        raise
    said = state_dir.log.read_bytes()[earlier:].decode(errors="replace")
    last = said.strip().rpartition("\n")[2].removeprefix("error: ")
    silent = (
        f"the orchestrator ended at once, and left no word in {state_dir.log}; check that the disk has room"
    )
    raise (ConfigError if child.returncode == _BAD_INPUT else FabricError)(last or silent)
