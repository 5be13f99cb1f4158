"""The kinds of shape, and the keys of each."""

from __future__ import annotations

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.schema import Shape
from fabriclab.orchestrator.topology.shapes import clos, custom, grids

_GRID = ("dimensions", "dims", "parallel", "spares")
_RAIL = ("xpus_per_host", "hosts_per_segment", "tors", "planes", "spines", "scale_up", "uplinks")
# The builder, the keys that it needs beside `xpus`, and those that it may have.
_KINDS = {
    "single-tier": (clos.single_tier, (), ("planes", "parallel")),
    "leaf-spine": (clos.leaf_spine, ("xpus_per_leaf", "spines"), ("parallel", "uplinks")),
    "fat-tree": (clos.fat_tree, (), ("radix", "oversubscription", "uplinks")),
    "rail": (clos.rail, (), _RAIL),
    "torus": (grids.torus, (), _GRID),
    "mesh": (grids.mesh, (), _GRID),
    "custom": (custom.custom, ("cables",), ("switches",)),
}


def keys_of(kind: str) -> tuple[str, ...]:
    _, required, optional = _KINDS.get(kind, (None, (), ()))
    return ("xpus", *required, *optional)


def build_wiring(shape: Shape, document: Document) -> Wiring:
    build, required, _ = _KINDS[shape.kind]
    keys = keys_of(shape.kind)
    for key in shape.given():
        if key not in ("kind", *keys):
            problem = f"is not a key of a {shape.kind} shape, which takes {', '.join(keys)}"
            raise document.error(("shape", key), problem)
    for key in required:
        if key not in shape.given():
            raise document.error(("shape", key), f"is missing; a {shape.kind} shape needs it")
    return build(shape, document)
