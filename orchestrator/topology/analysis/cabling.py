"""The wiring as it is bought: a router is part of its xPU, and the link between the two is no cable."""

from __future__ import annotations

from fabriclab.model.addresses import NetworkId
from fabriclab.model.wiring import Wiring


def cables_of(wiring: Wiring, network: NetworkId | None = None) -> list[int]:
    """Those of one network, or by default of all."""
    cables = range(wiring.cables) if network is None else wiring.cables_in(network)
    return [cable for cable in cables if not wiring.is_inner(cable)]


def attachments_of(wiring: Wiring) -> list[int]:
    """By NIC, the address where its cables end: its router if it has one, or else the NIC itself."""
    router_of = dict(wiring.ends(cable) for cable in wiring.roles if wiring.is_inner(cable))
    return [router_of.get(nic, nic) for nic in wiring.nics]


def domains_of(wiring: Wiring) -> list[list[int]]:
    """The xPUs of each domain."""
    members: dict[int, list[int]] = {}
    for xpu, domain in enumerate(wiring.domain_of):
        members.setdefault(domain, []).append(xpu)
    return list(members.values())
