"""The base class of the kinds of shape. It holds every question that the rest of fabriclab asks of one."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.validation import ABSENT, counted
from fabriclab.orchestrator.topology.keys.kinds import Kind, KindKeys
from fabriclab.orchestrator.topology.keys.sections import MAX_SWITCHES, MAX_XPUS, LinkKeys


class ShapeKeys(KindKeys):
    """The keys that kinds share. Every kind needs `xpus`, and lists the others if it takes them."""

    kind: str = ABSENT
    xpus: Annotated[int, counted(1, MAX_XPUS)] = ABSENT
    planes: Annotated[int, counted(1, MAX_SWITCHES)] = 1
    """single-tier: the switches, each cabled to every NIC. rail: the separate sets of spines."""
    parallel: Annotated[int, counted(1, 256)] = 1
    """Cables from a NIC to each plane, or from a leaf to each spine."""


class Contradiction(NamedTuple):
    """Two keys that say different things about one figure."""

    overruled: KeyPath
    winner: KeyPath
    problem: str


@dataclass(frozen=True)
class FabricShape(Kind):
    """A subclass is a kind of shape. It must give `key` and `build_wiring`."""

    # Whether shortest paths can wait on each other in a cycle, so that PFC or credits need virtual lanes.
    has_cycles: ClassVar[bool] = False

    entry: ShapeKeys
    # Whether the topology has a second network, which then joins the xPUs of each server.
    is_beside_scale_up: bool = False

    @classmethod
    def keys(cls) -> tuple[str, ...]:
        """All the keys that it may be given, beside `kind`."""
        return ("xpus", *cls.needs, *cls.takes)

    @abc.abstractmethod
    def build_wiring(self, document: Document) -> Wiring:
        """Refuses keys that do not fit together, and a fabric that is too large, before it builds one."""

    def cable_settings(self, wiring: Wiring, usual: LinkSettings, document: Document) -> list[LinkSettings]:
        """By cable, before overrides. `usual` are the settings under `links`."""
        return [usual] * wiring.cables

    def contradictions(self) -> list[Contradiction]:
        return []

    def bisection_orders(self) -> list[list[int]]:
        """Orders of the xPUs whose two halves may have the least bandwidth between them.

        The bisection always tries the xPUs by index, by rate and by domain, so a shape need not give those.
        """
        return []


def link_keys_in(entry: ShapeKeys) -> Iterator[tuple[KeyPath, LinkKeys]]:
    """Each set of link keys that was given inside a shape, with its path in its network's section."""
    for key, value in entry.given().items():
        if isinstance(value, LinkKeys):
            yield ("shape", key), value
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, LinkKeys):
                    yield ("shape", key, index), item
