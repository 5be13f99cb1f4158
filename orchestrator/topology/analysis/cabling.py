"""The wiring as it is bought: a router is part of its xPU, and the link between the two is no cable."""

from __future__ import annotations

from fabriclab.model.wiring import Wiring


def cables_of(wiring: Wiring) -> list[int]:
    return [cable for cable in range(wiring.cables) if not wiring.is_inner(cable)]


def attachments_of(wiring: Wiring) -> list[int]:
    """By xPU, the address where its cables end: its router if it has one, or else its NIC."""
    router_of = dict(wiring.ends(cable) for cable in wiring.roles if wiring.is_inner(cable))
    return [router_of.get(nic, nic) for nic in wiring.nics]
