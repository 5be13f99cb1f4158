"""The compatibility matrix: which rule holds for a device, beside one of its neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.orchestrator.topology.keys.device_keys import CompatibilityRule
from fabriclab.orchestrator.topology.keys.firmware import satisfies


class Rule(NamedTuple):
    number: int
    addresses: set[int]
    entry: CompatibilityRule


def rule_for(matrix: Sequence[Rule], address: int, own: str | None, neighbours: str | None) -> Rule | None:
    """The last that fits these two versions. With none, the device is admitted."""
    for rule in reversed(matrix):
        entry = rule.entry
        if (
            address in rule.addresses
            and satisfies(own, entry.firmware)
            and satisfies(neighbours, entry.neighbour)
        ):
            return rule
    return None
