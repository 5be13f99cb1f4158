"""What the shapes with several tiers of switches share: leaf-spine, fat-tree and rail."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import CableRole, Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, counted
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.sections import MAX_SWITCHES, MAX_XPUS, LinkKeys
from fabriclab.orchestrator.topology.shapes.shape import FabricShape, ShapeKeys


class ClosKeys(ShapeKeys):
    xpus_per_leaf: Annotated[int, counted(1, MAX_XPUS)] = ABSENT
    """leaf-spine: the last leaf may be part full."""
    spines: Annotated[int, counted(0, MAX_SWITCHES)] = ABSENT
    """leaf-spine: each is cabled to every leaf. rail: in each plane, or 0; by default, a segment's hosts."""
    radix: Annotated[int, counted(2, 256)] = ABSENT
    """fat-tree: a spine's ports; by default, the least that fit. rail: every switch's, to size its tiers."""
    uplinks: LinkKeys = ABSENT
    """leaf-spine, fat-tree, rail: other link keys for the cables between switches."""


class Clos(FabricShape):
    entry: ClosKeys

    def changes_by_role(self, usual: LinkSettings) -> dict[CableRole, dict[str, Any]]:
        """The link keys in which the cables of each role differ from the usual ones."""
        return {CableRole.UPLINKS: self.entry.uplinks.given() if self.entry.uplinks else {}}

    def cable_settings(self, wiring: Wiring, usual: LinkSettings, document: Document) -> list[LinkSettings]:
        by_role: dict[CableRole | None, LinkSettings] = {None: usual}
        for role, changes in self.changes_by_role(usual).items():
            with document.at("shape", role.value, defaults=("links",)):
                by_role[role] = amended(usual, changes)
        return [by_role[wiring.roles.get(cable)] for cable in range(wiring.cables)]


def wiring_in_tiers(xpus: int, tiers: Mapping[str, int]) -> tuple[Wiring, list[range]]:
    """A wiring with no cables yet, and the addresses of each tier. `tiers` has their names and sizes."""
    wiring = Wiring(xpus, (f"{name}{index}" for name, size in tiers.items() for index in range(size)))
    addresses = []
    rest = wiring.switches
    for size in tiers.values():
        addresses.append(rest[:size])
        rest = rest[size:]
    return wiring, addresses
