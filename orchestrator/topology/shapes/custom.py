"""A shape that lists its switches and cables."""

from __future__ import annotations

import re

from fabriclab.core.errors import suggest
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.schema import Shape
from fabriclab.orchestrator.topology.shapes.sizes import refuse_oversize


def custom(shape: Shape, document: Document) -> Wiring:
    refuse_oversize(len(shape.switches), len(shape.cables), document)
    taken: set[str] = set()
    for index, name in enumerate(shape.switches):
        where = ("shape", "switches", index)
        if "-" in name:
            problem = f"'{name}' cannot be a name, since - joins the two ends of a link"
            raise document.error(where, f"{problem}; write {name.replace('-', '_')}")
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise document.error(where, f"'{name}' cannot be a name; use letters, digits and _, as in tor_a")
        if name.lower() in taken or re.fullmatch(r"(nic|xpu)\d+", name.lower()):
            raise document.error(where, f"the name '{name}' is taken; choose another")
        taken.add(name.lower())
    wiring = Wiring(shape.xpus, shape.switches)
    for index, cable in enumerate(shape.cables):
        path = ("shape", "cables", index, "endpoints")
        ends = [name.strip().lower() for name in cable.endpoints]
        if len(ends) != 2:
            raise document.error(path, "a cable has two ends; write them as [nic0, tor_a]")
        for end in ends:
            if end not in wiring.addresses:
                mend = suggest(end.replace("xpu", "nic"), wiring.names)
                raise document.error(path, f"there is no NIC or switch '{end}'; {mend}")
        if ends[0] == ends[1]:
            raise document.error(path, f"the cable joins {ends[0]} to itself; name two different devices")
        wiring.add_cable(wiring.addresses[ends[0]], wiring.addresses[ends[1]])
    return wiring
