"""`fabriclab up` and `compose`."""

from __future__ import annotations

import contextlib
import json
import shlex
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import click

from fabriclab.cli.render.streams import printable
from fabriclab.cli.shared.connecting import connect
from fabriclab.cli.shared.flags import spell_flag, topology_from
from fabriclab.cli.shared.hangup import stopping_on_hangup
from fabriclab.cli.shared.ready_file import ready_file_of
from fabriclab.cli.shared.wall import address_of, seconds_of
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.compose import write_project
from fabriclab.orchestrator.cluster.daemon import ClusterOptions, serve_cluster
from fabriclab.orchestrator.cluster.messages import GetStatus
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.orchestrator.files.writing import require_writable
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.workers.limits import require_room
from fabriclab.runtime.process.lifetime import command_for, environment

_MAX_CONTAINERS = 1000


def _processes(topology: Topology, workers: str | None, least: int) -> int:
    with option("--workers"):
        devices = topology.wiring.devices
        return devices if workers is None else min(devices, whole_number(workers, least, 10**9))


def bring_up(
    topology: str, changes: list[str], faults: list[str], detach: bool, as_json: bool, **flags: Any
) -> None:
    fabric = topology_from(topology, changes, faults)
    home = StateDir(flags["cluster"])
    remote = None if flags["remote"] is None else address_of("--remote", flags["remote"])
    options = ClusterOptions(
        _processes(fabric, flags["workers"], least=int(bool(remote))),
        address_of("--listen", flags["listen"]),
        remote,
        seconds_of("--stall-limit", flags["stall_limit"]),
        seconds_of("--join-timeout", flags["join_timeout"]),
        flags["worker_key"] and Path(flags["worker_key"]),
        None if flags["metrics"] is None else address_of("--metrics", flags["metrics"]),
    )
    require_room(fabric.wiring, None, 0 if remote else options.processes, "--workers")
    if options.worker_key:
        with option("--worker-key"):
            require_writable(options.worker_key, may_make_folders=False)
            home.require_room_for_worker_key(options.worker_key)
    if remote:
        _warn_if_out_of_reach(remote)
    ready = ready_file_of(flags["ready_file"])
    home.require_free()
    if detach:
        words = [*(f"--set={each}" for each in changes), *(f"--fault={each}" for each in faults)]
        words += [f"{spell_flag(key)}={value}" for key, value in flags.items() if value is not None]
        _detach(home, [*words, "--", topology], until_up=not remote)
        _announce(home, fabric, options, flags["cluster"], as_json)
        return

    def on_up() -> None:
        _announce(home, fabric, options, flags["cluster"], as_json)
        if ready:
            ready.touch()

    try:
        with stopping_on_hangup():
            serve_cluster(home, fabric, options, on_up)
    finally:
        if ready:
            ready.unlink(missing_ok=True)


def _warn_if_out_of_reach(remote: str) -> None:
    """Debian and Ubuntu resolve a machine's own name to 127.0.1.1."""
    host = remote.rpartition(":")[0]
    with contextlib.suppress(OSError, UnicodeError):
        if (
            host != "localhost"
            and host != (number := socket.gethostbyname(host))
            and number.startswith("127.")
        ):
            problem = (
                f"{host} is {number} here, which no other machine can reach; give its address as a number"
            )
            click.echo(printable(f"warning: --remote: {problem}"), err=True)


def _announce(
    home: StateDir, fabric: Topology, options: ClusterOptions, named: str | None, as_json: bool
) -> None:
    card = home.info()
    assert card
    if as_json:
        about = {"cluster": home.name, "folder": str(home.folder), "pid": card.pid, "address": card.address}
        click.echo(
            json.dumps(
                {"version": 1, **about, "workers_address": card.workers_address, "metrics": card.metrics}
            )
        )
        return
    workers = count(options.processes, "worker")
    flag = f" --cluster {shlex.quote(named)}" if named else ""
    workers += f", which join at {card.workers_address}" if card.workers_address else ""
    click.echo(printable(f"the cluster '{home.name}' is up at {card.address}: {fabric.name} in {workers}"))
    if fabric.controller:
        click.echo(printable(f"its jobs run the congestion controller in {fabric.controller.path}"))
    if card.metrics:
        click.echo(f"its metrics are at {card.metrics}")
    click.echo(printable(f"next: fabriclab submit{flag}; fabriclab status{flag}; fabriclab down{flag}"))


def _detach(home: StateDir, words: list[str], until_up: bool) -> None:
    with home.open_log() as log:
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
            if (card := home.info()) and card.pid == child.pid:
                with contextlib.suppress(NotUp), connect(str(home.folder), None, None) as client:
                    if not until_up or client.ask(GetStatus(), dict)["state"] != "starting":
                        # It is meant to outlive us, so there is nothing to warn of.
                        child.returncode = 0
                        return
            time.sleep(0.05)
    except BaseException:
        child.terminate()
        raise
    said = home.log.read_bytes()[earlier:].decode(errors="replace")
    last = said.strip().rpartition("\n")[2].removeprefix("error: ")
    silent = f"the orchestrator ended at once, and left no word in {home.log}; check that the disk has room"
    raise (ConfigError if child.returncode == 2 else FabricError)(last or silent)


def write_compose(
    topology: str, changes: list[str], faults: list[str], workers: str | None, out: str
) -> None:
    fabric = topology_from(topology, changes, faults)
    folder = unused_folder(out, spell_flag)
    processes = _processes(fabric, workers, least=1)
    if processes > _MAX_CONTAINERS:
        raise ConfigError(
            f"{processes:,} containers are over the limit of {_MAX_CONTAINERS:,}; use --workers"
        )
    assert folder
    write_project(folder, fabric, processes)
    click.echo(printable(f"wrote {count(processes + 1, 'service')} for {fabric.name}"))
    click.echo(printable(f"next: cd {shlex.quote(out)} && docker compose up --detach --wait"))
