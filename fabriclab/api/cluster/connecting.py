"""From the keywords that pick a cluster to a connection with it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from fabriclab.api.cluster.wall import address_of
from fabriclab.api.keywords import (
    ClusterKeywords,
    flag_text,
    optional_path_text,
)
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.cluster.client import Client, locate
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.runtime.ipc.keys import read_key


@dataclass(frozen=True)
class ClusterAccess:
    """Which cluster is meant, and with which key. Whatever is None is left to its default."""

    cluster: str | None = None
    key: str | None = None
    address: str | None = None
    # Errors name an option by its keyword, unless this gives its flag.
    spell: Spelling = str

    @classmethod
    def of(
        cls,
        cluster: PathName | None = None,
        key: PathName | None = None,
        address: str | None = None,
        *,
        spell: Spelling,
    ) -> ClusterAccess:
        return cls(cluster_text(cluster), optional_path_text("key", key), flag_text(address), spell)

    def open(self) -> contextlib.closing[Client]:
        if self.address is None:
            return contextlib.closing(Client(*locate(StateDir(self.cluster), self.key)))
        name = self.spell("address")
        if self.key is None:
            raise ConfigError(f"{name}: needs {self.spell('key')}; ask the cluster's owner for one")
        return contextlib.closing(Client(address_of(name, self.address), read_key(Path(self.key))))

    def keywords(self) -> ClusterKeywords:
        return ClusterKeywords(cluster=self.cluster, key=self.key, address=self.address)

    def refuse_beside(self, run_folder: str) -> None:
        for name, value in self.keywords().items():
            if value is not None:
                raise ConfigError(
                    f"{self.spell(name)} is for a cluster, and {run_folder} is a run folder; leave one out"
                )


def cluster_text(cluster: PathName | None) -> str | None:
    """A `Path` always means a folder, though its text may look like a cluster's name."""
    if isinstance(cluster, os.PathLike):
        return str(Path(cluster).absolute())
    return optional_path_text("cluster", cluster)
