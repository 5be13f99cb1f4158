"""Builds the wiring of each kind of shape."""

from __future__ import annotations

import re

from fabriclab.core.errors import suggest
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.schema import MAX_CABLES, MAX_SWITCHES, Shape
from fabriclab.orchestrator.topology.wiring import Wiring


def build_wiring(shape: Shape, document: Document) -> Wiring:
    build, required, optional = _KINDS[shape.kind]
    for key in shape.given():
        if key not in ("kind", "xpus", *required, *optional):
            keys = ", ".join(("xpus", *required, *optional))
            raise document.error(("shape", key), f"is not a key of a {shape.kind} shape, which takes {keys}")
    for key in required:
        if key not in shape.given():
            raise document.error(("shape", key), f"is missing; a {shape.kind} shape needs it")
    return build(shape, document)


def _refuse_oversize(switches: int, cables: int, document: Document) -> None:
    for count, limit, what in ((switches, MAX_SWITCHES, "switches"), (cables, MAX_CABLES, "cables")):
        if count > limit:
            raise document.error(("shape",), f"has {count:,} {what}; the limit is {limit:,}")


def _single_tier(shape: Shape, document: Document) -> Wiring:
    _refuse_oversize(shape.planes, shape.xpus * shape.planes * shape.parallel, document)
    wiring = Wiring(shape.xpus, (f"sw{plane}" for plane in range(shape.planes)))
    for nic in range(shape.xpus):
        for switch in wiring.switches:
            for _ in range(shape.parallel):
                wiring.add_cable(nic, switch)
    return wiring


def _leaf_spine(shape: Shape, document: Document) -> Wiring:
    count = -(-shape.xpus // shape.xpus_per_leaf)
    _refuse_oversize(count + shape.spines, shape.xpus + count * shape.spines * shape.parallel, document)
    names = [*(f"leaf{i}" for i in range(count)), *(f"spine{i}" for i in range(shape.spines))]
    wiring = Wiring(shape.xpus, names)
    leaves, spines = wiring.switches[:count], wiring.switches[count:]
    for nic in range(shape.xpus):
        wiring.add_cable(nic, leaves[nic // shape.xpus_per_leaf])
    for leaf in leaves:
        for spine in spines:
            for _ in range(shape.parallel):
                wiring.add_cable(leaf, spine)
    return wiring


def _custom(shape: Shape, document: Document) -> Wiring:
    _refuse_oversize(len(shape.switches), len(shape.cables), document)
    taken: set[str] = set()
    for index, name in enumerate(shape.switches):
        where = ("shape", "switches", index)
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


# The builder, the keys that it needs beside `xpus`, and those that it may have.
_KINDS = {
    "single-tier": (_single_tier, (), ("planes", "parallel")),
    "leaf-spine": (_leaf_spine, ("xpus_per_leaf", "spines"), ("parallel",)),
    "custom": (_custom, ("cables",), ("switches",)),
}
