"""The file of each of the library's algorithms. Their `state` is the `Choice`, which has the protocol."""

from __future__ import annotations

from types import ModuleType

from fabriclab.model.nccl import NcclAlgorithm
from fabriclab.nodes.collectives.nccl import nvls, pxn, ring, tree

NCCL_ALGORITHMS: dict[NcclAlgorithm, ModuleType] = {
    NcclAlgorithm.RING: ring,
    NcclAlgorithm.TREE: tree,
    NcclAlgorithm.NVLS: nvls,
    NcclAlgorithm.NVLS_TREE: nvls,
    NcclAlgorithm.PXN: pxn,
}
