"""The wiring as it is bought: a router is part of its xPU, and the link between the two is no cable."""

from __future__ import annotations

from fabriclab.model.wiring import Wiring


def cables_of(wiring: Wiring) -> list[int]:
    return [cable for cable in range(wiring.cables) if wiring.roles.get(cable) != "inner"]


def homes_of(wiring: Wiring) -> list[int]:
    """By xPU, the address where its cables end: its router if it has one, or else its NIC."""
    routers = dict(wiring.ends(cable) for cable, role in wiring.roles.items() if role == "inner")
    return [routers.get(nic, nic) for nic in range(wiring.xpus)]


def lowest(xpus: int) -> int:
    """Of a set of xPUs that is held as one bit for each."""
    return (xpus & -xpus).bit_length() - 1
