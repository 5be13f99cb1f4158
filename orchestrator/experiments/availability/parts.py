"""The parts of a fabric that can fail, and what each failure takes with it."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.loading.load import Topology


class PartKind(enum.StrEnum):
    XPU = "xpu"
    SERVER = "server"
    NIC = "nic"
    CABLE = "cable"
    SWITCH = "switch"


@dataclass(frozen=True, order=True)
class Part:
    kind: PartKind
    # That of the xPU, the server or the cable, or the address of the NIC or switch.
    number: int
    # As a fault names it: `xpu3`, `host0`, `upnic3`, `nic3-tor3` or `tor3`.
    name: str = field(compare=False)
    # A cable's `links.optics`, if it has any.
    optics: str | None = field(default=None, compare=False)

    def as_fault(self) -> dict[str, str]:
        """The keys of the fault that breaks it."""
        return {"down" if self.kind is PartKind.CABLE else "kill": self.name}


def parts_of(topology: Topology) -> list[Part]:
    """Those of all networks, kind by kind. A link inside a chip is no part, and nor is a shut cable."""
    wiring = topology.wiring
    cables = [
        Part(
            PartKind.CABLE, cable, wiring.cable_name(cable, exactly=True), topology.links_of(cable)[0].optics
        )
        for cable in range(wiring.cables)
        if not (wiring.is_inner(cable) or cable in topology.survey.shut)
    ]
    return [
        *(Part(PartKind.XPU, xpu, wiring.device_name(xpu)) for xpu in range(wiring.xpus)),
        *(Part(PartKind.SERVER, server, f"host{server}") for server in range(len(wiring.servers))),
        *(Part(PartKind.NIC, nic, wiring.names[nic]) for nic in wiring.nics),
        *cables,
        *(Part(PartKind.SWITCH, switch, wiring.names[switch]) for switch in wiring.switches),
    ]


def devices_lost_with(wiring: Wiring, part: Part) -> list[int]:
    """The device numbers of all that dies with this part. A cable takes no device with it."""
    match part.kind:
        case PartKind.XPU:
            return wiring.dying_with(part.number)
        case PartKind.SERVER:
            return wiring.servers[part.number]
        case PartKind.CABLE:
            return []
        case _:
            return wiring.dying_with(wiring.device_number(part.number))


def xpus_lost_with(wiring: Wiring, parts: Iterable[Part]) -> frozenset[int]:
    """The xPUs that die with these parts. Others may live on and be cut off, which `states` finds."""
    return frozenset(
        filter(wiring.is_xpu, (each for part in parts for each in devices_lost_with(wiring, part)))
    )
