"""`fabriclab worker`."""

from __future__ import annotations

import os
import re
import socket
import time
from functools import partial
from pathlib import Path

import click

from fabriclab.api.cluster.ready_file import ready_file_of
from fabriclab.api.cluster.wall import address_of, seconds_of
from fabriclab.cli.shared.hangup import stopping_on_hangup
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.runtime.ipc.keys import read_key
from fabriclab.runtime.process.agent import Agent


def join_cluster(
    cluster: str | None,
    join: str | None,
    key: str | None,
    name: str | None,
    host: str | None,
    join_timeout: str,
    ready_file: str | None,
) -> None:
    state_dir = StateDir(cluster)
    join_seconds = seconds_of("--join-timeout", join_timeout)
    address = join and address_of("--join", join)
    key_file = Path(key) if key else state_dir.key_file("worker")
    ready = ready_file_of("--ready-file", ready_file)
    host = host and _own_address(host)
    if name and not name.isprintable():
        raise ConfigError(f"--name: {name!a:.80} is no worker's name; status lists those that are missing")
    # The scheduler may start workers before the orchestrator has made its keys.
    deadline = time.monotonic() + join_seconds
    say = partial(click.echo, err=True)
    if not os.path.lexists(key_file):
        say(f"waiting for {key_file}")
    while not (os.path.lexists(key_file) and (address or state_dir.info())):
        if time.monotonic() > deadline:
            missing = f"the cluster '{state_dir.name}'" if os.path.lexists(key_file) else key_file
            raise FabricError(f"{missing} did not appear in {join_seconds:g} s; start one with up --remote")
        time.sleep(0.2)
    if not address and (info := state_dir.info()):
        address = info.workers_address
    if not address:
        raise ConfigError(f"the cluster '{state_dir.name}' has its own workers; bring one up with --remote")
    if (secret := read_key(key_file)).role != "worker":
        raise ConfigError(f"{key_file}: is the {secret.role} key; use worker.key")
    with stopping_on_hangup():
        Agent(address, secret, name, host, say).serve(join_seconds, ready)


def _own_address(host: str) -> str:
    """As a number, since ZeroMQ binds no names. Otherwise only each worker process would find it wrong."""
    if not re.fullmatch(r"[\w.-]{1,253}", host, re.ASCII):
        raise ConfigError(f"--host: '{host:.80}' is no address; write it like 127.0.0.1, with no port")
    try:
        with socket.socket() as probe:
            probe.bind((socket.gethostbyname(host), 0))
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--host: cannot listen on {host}: {error}; name an address of this machine"
        ) from None
