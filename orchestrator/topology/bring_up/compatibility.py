"""The compatibility matrix: which rule holds for a device, by its firmware and that of a neighbour."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.device_keys import Admission, CompatibilityRule
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.patterns import match_devices


class Rule(NamedTuple):
    # Its index under `compatibility`.
    number: int
    addresses: set[int]
    entry: CompatibilityRule


def read_matrix(entries: Sequence[CompatibilityRule], wiring: Wiring, document: Document) -> list[Rule]:
    rules = []
    for index, entry in enumerate(entries):
        path = ("compatibility", index)
        limits = [key for key in ("without", "rate") if getattr(entry, key)]
        if entry.action is Admission.DEGRADE and not limits:
            raise document.error((*path, "action"), "degrade needs 'without' or 'rate'; try without: engine")
        if entry.action is not Admission.DEGRADE and limits:
            raise document.error((*path, limits[0]), f"does not go with {entry.action}; it is for degrade")
        with document.at(*path, "match"):
            devices = match_devices(wiring, ["*"] if entry.match is None else entry.match)
        rules.append(Rule(index, set(map(wiring.address_of, devices)), entry))
    return rules


def rule_for(matrix: Sequence[Rule], address: int, own: str | None, neighbours: str | None) -> Rule | None:
    """The last rule that fits the device's own version and its neighbour's. With none, it is admitted."""
    for rule in reversed(matrix):
        entry = rule.entry
        if (
            address in rule.addresses
            and satisfies(own, entry.firmware)
            and satisfies(neighbours, entry.neighbour)
        ):
            return rule
    return None
