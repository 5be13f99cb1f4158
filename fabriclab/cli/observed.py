"""Opens what `diagnose` and `report` look at: a run folder, or a cluster's running or latest job."""

from __future__ import annotations

from pathlib import Path

from fabriclab.cli.connecting import connect
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.messages import GetObservation, Observed
from fabriclab.orchestrator.observing.observation import Observation
from fabriclab.orchestrator.records.folder import OBSERVED, read_document


def from_folder(folder: str, **where: str | None) -> Observation:
    if given := [f"--{flag}" for flag, value in where.items() if value is not None]:
        raise ConfigError(f"{given[0]} is for a cluster, and {folder} is a run folder; leave one out")
    observation = read_document(Path(folder), OBSERVED, Observation)
    if problem := observation.inconsistency():
        raise ConfigError(
            f"{Path(folder, OBSERVED)}: is damaged ({problem}); restore it, or record the run again"
        )
    return observation


def from_cluster(cluster: str | None, key: str | None, address: str | None) -> Observed:
    with connect(cluster, key, address) as client:
        return client.ask(GetObservation(), Observed)
