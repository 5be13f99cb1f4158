"""What each NIC and switch is, by a topology's `devices`: its firmware, its rates and its abilities."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from fabriclab.model.discovery import Identity
from fabriclab.model.settings import Abilities
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.device_keys import DeviceKeys
from fabriclab.orchestrator.topology.keys.patterns import match_devices


def read_identities(entries: Sequence[DeviceKeys], wiring: Wiring, document: Document) -> list[Identity]:
    """The identity of each NIC and switch, by address."""
    identities = [Identity()] * len(wiring.names)
    for index, entry in enumerate(entries):
        path = ("devices", index)
        with document.at(*path, "match"):
            addresses = wiring.addresses_of(match_devices(wiring, entry.match))
        given = {key: tuple(each) if isinstance(each, list) else each for key, each in entry.given().items()}
        of_any_device = {key: given[key] for key in Identity.__struct_fields__ if key in given}
        of_a_nic = {key: given[key] for key in Abilities.__struct_fields__ if key in given}
        if not (of_any_device or of_a_nic):
            raise document.error(path, "says nothing of them; add a key, such as firmware: '2.10'")
        if entry.rates == []:
            raise document.error((*path, "rates"), "is empty; list some, such as [400Gbps, 200Gbps]")
        if of_a_nic and not any(map(wiring.is_nic, addresses)):
            raise document.error((*path, min(of_a_nic)), "is for NICs; match some, as in nic0..3")
        for address in addresses:
            identity = replace(identities[address], **of_any_device)
            if wiring.is_nic(address):
                identity = replace(identity, abilities=replace(identity.abilities, **of_a_nic))
            identities[address] = identity
    return identities
