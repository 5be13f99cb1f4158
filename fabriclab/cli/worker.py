"""`fabriclab worker`."""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path

import click

from fabriclab.cli.wall import address_of, seconds_of
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster.home import Home
from fabriclab.runtime.agent import Agent
from fabriclab.runtime.keys import read_key


def join_cluster(
    cluster: str | None,
    join: str | None,
    key: str | None,
    name: str | None,
    host: str | None,
    join_timeout: str,
    ready_file: str | None,
) -> None:
    home, patience = Home(cluster), seconds_of("--join-timeout", join_timeout)
    address, key_file = join and address_of("--join", join), Path(key) if key else home.key_file("worker")
    # The scheduler may start workers before the orchestrator has made its keys.
    deadline, say = time.monotonic() + patience, partial(click.echo, err=True)
    if not os.path.lexists(key_file):
        say(f"waiting for {key_file}")
    while not (os.path.lexists(key_file) and (address or home.card())):
        if time.monotonic() > deadline:
            missing = f"the cluster '{home.name}'" if os.path.lexists(key_file) else key_file
            raise FabricError(f"{missing} did not appear in {patience:g} s; start one with up --remote")
        time.sleep(0.2)
    if not address and (card := home.card()):
        address = card.workers_address
    if not address:
        raise ConfigError(f"the cluster '{home.name}' has its own workers; bring one up with --remote")
    if (secret := read_key(key_file)).role != "worker":
        raise ConfigError(f"{key_file}: is the {secret.role} key; use worker.key")
    Agent(address, secret, name, host, say).serve(patience, Path(ready_file) if ready_file else None)
