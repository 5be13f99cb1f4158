"""What each device is and what the manager is to do about it, checked against the wiring."""

from __future__ import annotations

from msgspec.structs import replace

from fabriclab.model.discovery import Identity
from fabriclab.model.settings import Abilities
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.bring_up.compatibility import Rule
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.schema import TopologyFile


def identities(keys: TopologyFile, wiring: Wiring, document: Document) -> list[Identity]:
    """By address."""
    devices = [Identity()] * len(wiring.names)
    for index, entry in enumerate(keys.devices):
        path = ("devices", index)
        with document.at(*path, "match"):
            addresses = _addresses(wiring, entry.match)
        given = {key: tuple(each) if isinstance(each, list) else each for key, each in entry.given().items()}
        own = {key: given[key] for key in Identity.__struct_fields__ if key in given}
        abilities = {key: given[key] for key in Abilities.__struct_fields__ if key in given}
        if not (own or abilities):
            raise document.error(path, "says nothing of them; add a key, such as firmware: '2.10'")
        if entry.rates == []:
            raise document.error((*path, "rates"), "is empty; list some, such as [400Gbps, 200Gbps]")
        if abilities and min(addresses) >= wiring.xpus:
            raise document.error((*path, min(abilities)), "is for NICs; match some, as in nic0..3")
        for address in addresses:
            if address < wiring.xpus:
                changed = replace(devices[address].abilities, **abilities)
                devices[address] = replace(devices[address], abilities=changed)
            devices[address] = replace(devices[address], **own)
    return devices


def matrix(keys: TopologyFile, wiring: Wiring, document: Document) -> list[Rule]:
    rules = []
    for index, entry in enumerate(keys.compatibility):
        path = ("compatibility", index)
        limits = [key for key in ("without", "rate") if getattr(entry, key)]
        if entry.action == "degrade" and not limits:
            raise document.error((*path, "action"), "degrade needs 'without' or 'rate'; try without: engine")
        if entry.action != "degrade" and limits:
            raise document.error((*path, limits[0]), f"does not go with {entry.action}; it is for degrade")
        with document.at(*path, "match"):
            rules.append(
                Rule(index, _addresses(wiring, ["*"] if entry.match is None else entry.match), entry)
            )
    return rules


def _addresses(wiring: Wiring, patterns: list[str]) -> set[int]:
    return set(map(wiring.address_of, match_devices(wiring, patterns)))
