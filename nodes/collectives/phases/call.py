"""One call of a collective, as its description sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.model.settings import EngineMap, FabricPlan
from fabriclab.nodes.collectives.phases.tokens import Tokens
from fabriclab.numerics.dtypes import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """Several groups of one shape may make the same call side by side, as the rails of a cluster do."""

    # By group and rank.
    xpus: Array
    # The whole buffer.
    size: float
    root: int = 0
    # By rank, a number that it shares with the ranks of its domain. Only `hierarchical` needs it.
    domains: Array = field(default_factory=lambda: np.empty(0, int))
    tokens: Tokens = field(default_factory=lambda: Tokens(np.empty((0, 0, 0), int)))

    @property
    def ranks(self) -> int:
        ranks: int = self.xpus.shape[1]
        return ranks

    @property
    def chunk(self) -> float:
        return self.size / self.ranks

    @property
    def root_xpus(self) -> Array:
        return self.xpus[:, [self.root]]

    def ahead(self, distance: int) -> Array:
        """For each rank, the xPU of the rank that is this far ahead of it."""
        return np.roll(self.xpus, -distance, axis=1)

    def with_size(self, size: float) -> Self:
        return replace(self, size=size)


@dataclass(frozen=True, kw_only=True, eq=False)
class FabricCall(Call):
    """A call for the algorithms that look at the fabric."""

    fabric: FabricPlan
    # By network, as its manager last gave them out. A description may be asked again once they have changed.
    engines: Sequence[EngineMap]
    # The network whose engines have failed this call, so that it must do without them.
    abandoned: NetworkId | None = None
    # How many times as large as the elements the partial sums between two engines are.
    widening: float = 1

    @property
    def members(self) -> tuple[int, ...]:
        """Those of the first group."""
        return tuple(self.xpus[0].tolist())

    @property
    def network(self) -> NetworkId:
        return self.fabric.network_among(self.members)
