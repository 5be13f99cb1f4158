"""The descriptions of the built-in algorithms, by the names of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType

from fabriclab.model.nccl import NcclAlgorithm
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.phases import direct, halving_doubling, hierarchical, ring, switch, tree
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.nccl import nvls, pxn
from fabriclab.nodes.collectives.phases.nccl import ring as nccl_ring
from fabriclab.nodes.collectives.phases.nccl import tree as nccl_tree
from fabriclab.nodes.collectives.phases.phase import Phase

DESCRIPTIONS: dict[str, ModuleType] = {
    IN_SWITCH: switch,
    "ring": ring,
    "tree": tree,
    "halving-doubling": halving_doubling,
    "direct": direct,
    "hierarchical": hierarchical,
}
NCCL_DESCRIPTIONS: dict[NcclAlgorithm, ModuleType] = {
    NcclAlgorithm.RING: nccl_ring,
    NcclAlgorithm.TREE: nccl_tree,
    NcclAlgorithm.NVLS: nvls,
    NcclAlgorithm.NVLS_TREE: nvls,
    NcclAlgorithm.PXN: pxn,
}


def description_of(collective: Collective, algo: str) -> Callable[[Call], Iterator[Phase]]:
    """That of `switch` needs a `FabricCall`."""
    description: Callable[[Call], Iterator[Phase]] = getattr(DESCRIPTIONS[algo], collective.name)
    return description
