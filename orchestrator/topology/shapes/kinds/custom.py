"""`custom`: the user lists the switches and the cables."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import Field

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import OR_EMPTY
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.sections import LinkKeys
from fabriclab.orchestrator.topology.shapes.shape import FabricShape, ShapeKeys
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits


class CableEntry(LinkKeys):
    """One cable of a custom shape."""

    endpoints: list[str]
    """Two NICs or switches, such as [nic0, tor_a]."""


class CustomKeys(ShapeKeys):
    switches: Annotated[list[str], OR_EMPTY] = Field(default_factory=list)
    """custom: their names."""
    cables: Annotated[list[CableEntry], OR_EMPTY] = Field(default_factory=list)
    """custom: list a pair twice for parallel cables."""


class Custom(FabricShape):
    key = "custom"
    order = 7
    needs = ("cables",)
    takes = ("switches",)

    entry: CustomKeys

    def build_wiring(self, document: Document) -> Wiring:
        entry = self.entry
        require_within_limits(document, switches=len(entry.switches), cables=len(entry.cables))
        taken: set[str] = set()
        for index, name in enumerate(entry.switches):
            with document.at("shape", "switches", index):
                _check_switch_name(name, taken)
            taken.add(name.lower())
        wiring = Wiring(entry.xpus, entry.switches)
        for index, cable in enumerate(entry.cables):
            with document.at("shape", "cables", index, "endpoints"):
                first, second = _addresses_of(cable.endpoints, wiring)
            wiring.add_cable(first, second)
        return wiring

    def cable_settings(self, wiring: Wiring, usual: LinkSettings, document: Document) -> list[LinkSettings]:
        settings = []
        for index, cable in enumerate(self.entry.cables):
            changes = {key: value for key, value in cable.given().items() if key in LinkKeys.model_fields}
            with document.at("shape", "cables", index, defaults=("links",)):
                settings.append(amended(usual, changes))
        return settings


def _check_switch_name(name: str, taken: set[str]) -> None:
    if "-" in name:
        problem = f"'{name}' cannot be a name, since - joins the two ends of a link"
        raise ConfigError(f"{problem}; write {name.replace('-', '_')}")
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise ConfigError(f"'{name}' cannot be a name; use letters, digits and _, as in tor_a")
    if name.lower() in taken or re.fullmatch(r"(nic|xpu)\d+", name.lower()):
        raise ConfigError(f"the name '{name}' is taken; choose another")


def _addresses_of(endpoints: list[str], wiring: Wiring) -> tuple[int, int]:
    if len(endpoints) != 2:
        raise ConfigError("a cable has two ends; write them as [nic0, tor_a]")
    first, second = (name.strip().lower() for name in endpoints)
    for end in (first, second):
        if end not in wiring.addresses:
            remedy = suggest(end.replace("xpu", "nic"), wiring.names)
            raise ConfigError(f"there is no NIC or switch '{end}'; {remedy}")
    if first == second:
        raise ConfigError(f"the cable joins {first} to itself; name two different devices")
    return wiring.addresses[first], wiring.addresses[second]
