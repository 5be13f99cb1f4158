"""Finds the algorithms that a job asks for, on its xPUs and among the user's files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fabriclab.model.job import SourceFile
from fabriclab.nodes.collectives.automatic import Chooser
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.collectives.phases.catalogue import GroupShape, flow_count
from fabriclab.orchestrator.jobs.msccl import msccl_source
from fabriclab.orchestrator.jobs.programs import read_algorithm
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.tuning import facts_of


@dataclass
class Algorithms:
    """The `AlgorithmFinder` of a job whose ranks are on `members`."""

    topology: Topology
    members: Sequence[int]

    def built_in(self, collective: Collective, wanted: object, size: int | None) -> str:
        name = None if wanted is None else self._chooser.checked_name(collective, wanted)
        return name if name and size is None else self._chooser.choose(collective, size or 0, name)

    @cached_property
    def _chooser(self) -> Chooser:
        return Chooser(facts_of(self.topology, self.members), tuple(self.members))

    def flow_count(self, collective: Collective, algo: str | None, size: int) -> int:
        algo = self._chooser.choose(collective, 0 if collective.is_uneven else size, algo)
        wiring = self.topology.wiring
        network = wiring.network_among(self.members)
        domain_of = wiring.domains_in(network)
        ranks_by_domain = Counter(domain_of[member] for member in self.members)
        trees = self.topology.trees_among(self.members) if algo == IN_SWITCH else []
        if algo in CHOICES and CHOICES[algo].algorithm.uses_engines:
            node = [member for member in self.members if domain_of[member] == domain_of[self.members[0]]]
            trees = self.topology.trees_among(node)
        shape = GroupShape(
            ranks=len(self.members),
            domains=len(ranks_by_domain),
            largest_domain=max(ranks_by_domain.values()),
            trees=len(trees),
            leaves=len(trees[0].branches) if trees else 0,
            has_two_networks=wiring.has_two_networks,
        )
        return flow_count(collective, algo, shape)

    def read_file(self, path: Path, collectives: Sequence[Collective]) -> SourceFile:
        return read_algorithm(path, collectives)

    def msccl_source(self, algo: object) -> SourceFile | None:
        return msccl_source(algo)
