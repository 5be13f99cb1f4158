"""Opens what `diagnose` and `report` look at: a run folder, or a cluster's running or latest job."""

from __future__ import annotations

from fabriclab.cli.shared.recalling import latest_seen
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.messages import Observed


def require_no_cluster(folder: str, **where: str | None) -> None:
    if given := [f"--{flag}" for flag, value in where.items() if value is not None]:
        raise ConfigError(f"{given[0]} is for a cluster, and {folder} is a run folder; leave one out")


def from_cluster(cluster: str | None, key: str | None, address: str | None) -> Observed:
    return latest_seen(cluster=cluster, key=key, address=address)
