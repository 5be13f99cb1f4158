"""Finds the algorithms that a job asks for, on its xPUs and among the user's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabriclab.model.job import SourceFile
from fabriclab.nodes.collectives.automatic import Chooser
from fabriclab.nodes.collectives.choice import named_algorithm
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.orchestrator.jobs.programs import read_algorithm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.tuning import facts_of


@dataclass
class Algorithms:
    """The `AlgorithmFinder` of a job whose ranks are on `members`."""

    topology: Topology
    members: Sequence[int]

    def built_in(self, collective: Collective, wanted: object, size: int) -> str:
        if wanted is not None:
            has_engine = bool(self.topology.trees_among(self.members))
            return named_algorithm(collective, wanted, has_engine=has_engine)
        return Chooser(facts_of(self.topology, self.members), tuple(self.members)).choose(collective, size)

    def read_file(self, path: Path, collectives: Sequence[Collective]) -> SourceFile:
        return read_algorithm(path, collectives)
