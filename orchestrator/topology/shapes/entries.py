"""Finds the kinds of shape, and checks a topology's `shape` against its kind."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, one_of
from fabriclab.orchestrator.topology.keys.kinds import find_kinds, merged_keys
from fabriclab.orchestrator.topology.shapes import kinds
from fabriclab.orchestrator.topology.shapes.shape import FabricShape, ShapeKeys

SHAPE_KINDS = find_kinds(kinds, FabricShape)  # type: ignore[type-abstract]

if TYPE_CHECKING:
    _KeysOfAllKinds = ShapeKeys
else:
    _KeysOfAllKinds = merged_keys(SHAPE_KINDS.values())


class Shape(_KeysOfAllKinds):
    """The devices, and how they are cabled."""

    kind: Annotated[str, one_of(*SHAPE_KINDS)] = ABSENT


def keys_of_shape(kind: str) -> tuple[str, ...]:
    """The keys of the kind with this name. An unknown name has only those that all kinds have."""
    return SHAPE_KINDS[kind].keys() if kind in SHAPE_KINDS else FabricShape.keys()


def read_shape(entry: Shape, document: Document, *, is_beside_scale_up: bool = False) -> FabricShape:
    kind = SHAPE_KINDS[entry.kind]
    given = entry.given()
    for key in given:
        if key not in ("kind", *kind.keys()):
            problem = f"is not a key of a {kind.key} shape, which takes {', '.join(kind.keys())}"
            raise document.error(("shape", key), problem)
    for key in kind.needs:
        if key not in given:
            raise document.error(("shape", key), f"is missing; a {kind.key} shape needs it")
    return kind(entry, is_beside_scale_up)
