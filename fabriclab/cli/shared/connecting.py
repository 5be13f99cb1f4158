"""From the flags that pick a cluster to a connection with it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from fabriclab.cli.shared.wall import address_of
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.client import Client, locate
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.runtime.ipc.keys import read_key


def connect(cluster: str | None, key: str | None, address: str | None) -> contextlib.closing[Client]:
    if address is None:
        return contextlib.closing(Client(*locate(StateDir(cluster), key)))
    if key is None:
        raise ConfigError("--address: needs --key; ask the cluster's owner for one")
    return contextlib.closing(Client(address_of("--address", address), read_key(Path(key))))
