"""Puts NICs into the traffic classes of `qos.classes`."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.sections import MAX_CLASSES, QosKeys


def class_of_each_nic(qos: QosKeys, wiring: Wiring, document: Document) -> dict[int, int]:
    """By xPU, since its NICs share a class. One that none matches has no entry, and is in the first."""
    if len(qos.classes) > MAX_CLASSES:
        problem = f"has {len(qos.classes)} classes; the limit is {MAX_CLASSES}"
        raise document.error(("qos", "classes"), problem)
    class_of = {}
    for index, entry in enumerate(qos.classes):
        if not entry.match:
            continue
        with document.at("qos", "classes", index, "match"):
            for address in map(wiring.address_of, match_devices(wiring, entry.match)):
                if wiring.is_switch(address):
                    raise ConfigError(f"{wiring.names[address]} is a switch; name NICs, as in nic0..3")
                class_of[wiring.xpu_of(address)] = DATA_CLASS + index
    return class_of
