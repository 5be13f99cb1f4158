"""The compatibility matrix: which rule holds for a device, by its firmware and that of a neighbour."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from fabriclab.core.units import format_rate
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.device_keys import Admission, CompatibilityRule, Feature
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.patterns import match_devices


class Rule(NamedTuple):
    # Its index under `compatibility`.
    number: int
    addresses: set[int]
    entry: CompatibilityRule


class Side(NamedTuple):
    """A device, one of its cables, and the device at that cable's far end."""

    address: int
    cable: int
    neighbour: int


@dataclass
class Ruling:
    """What the matrix makes of a whole fabric's versions."""

    # By address, the reason, such as 'firmware 1.4 (compatibility[1])'.
    quarantined: dict[int, str] = field(default_factory=dict)
    # By address and number of the rule, what the device has to do without and why, as a sentence.
    degraded: dict[tuple[int, int], str] = field(default_factory=dict)
    # These two are by cable.
    rate_limits: dict[int, int] = field(default_factory=dict)
    without_retry: set[int] = field(default_factory=set)
    without_engine: set[int] = field(default_factory=set)
    # Each NIC with a feature of the transport that it may not use.
    nic_limits: set[tuple[int, Feature]] = field(default_factory=set)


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


def _rule_for(matrix: Sequence[Rule], address: int, own: str | None, neighbours: str | None) -> Rule | None:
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


def apply_matrix(
    matrix: Sequence[Rule], wiring: Wiring, sides: Iterable[Side], versions: Mapping[int, str]
) -> Ruling:
    """Judges each device beside each of its neighbours. `versions` lacks the devices that state none."""
    ruling = Ruling()
    for side in sides if matrix else ():
        own = versions.get(side.address)
        theirs = versions.get(side.neighbour)
        rule = _rule_for(matrix, side.address, own, theirs)
        if rule is None:
            continue
        why = f"firmware {own}" if own else "no stated firmware"
        if rule.entry.neighbour:
            why += f" beside {wiring.names[side.neighbour]} with {theirs}"
        why += f" (compatibility[{rule.number}])"
        match rule.entry.action:
            case Admission.ADMIT:
                pass
            case Admission.QUARANTINE:
                ruling.quarantined.setdefault(side.address, why)
            case Admission.DEGRADE:
                _degrade(ruling, rule.entry, side, wiring)
                what = f"{wiring.names[side.address]} runs {_limits_in_words(rule.entry)} for {why}"
                ruling.degraded.setdefault((side.address, rule.number), what)
            case _:
                assert_never(rule.entry.action)
    return ruling


def _degrade(ruling: Ruling, rule: CompatibilityRule, side: Side, wiring: Wiring) -> None:
    if rule.rate and not wiring.is_inner(side.cable):
        ruling.rate_limits[side.cable] = min(rule.rate, ruling.rate_limits.get(side.cable, rule.rate))
    for feature in rule.without or ():
        match feature:
            case Feature.RETRY:
                ruling.without_retry.add(side.cable)
            case Feature.ENGINE:
                if wiring.is_switch(side.address):
                    ruling.without_engine.add(side.address)
            case Feature.SELECTIVE | Feature.SPRAY:
                if wiring.is_nic(side.address):
                    ruling.nic_limits.add((side.address, feature))
            case _:
                assert_never(feature)


def _limits_in_words(rule: CompatibilityRule) -> str:
    limits = [f"without {feature}" for feature in rule.without or ()]
    if rule.rate:
        limits.append(f"at up to {format_rate(rule.rate)}")
    return ", ".join(limits)
