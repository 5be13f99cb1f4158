"""`rail`: a rail-optimised fabric, as in HPN.

The xPUs of a host share a scale-up switch. Hosts are grouped into segments, and the nth xPUs of a segment's
hosts form a rail, which shares its top-of-rack switches (ToRs). Each ToR is cabled to every spine of a plane.

In a topology with a `scale_up` network, that joins the xPUs of a host, and this shape has only the rails.
"""

from __future__ import annotations

import math
from typing import Annotated, Any

from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import CableRole, Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, counted
from fabriclab.orchestrator.topology.keys.sections import MAX_SWITCHES, LinkKeys
from fabriclab.orchestrator.topology.shapes.clos import Clos, ClosKeys, wiring_in_tiers
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits, wrong_count_error

# How many times faster than the other cables those inside a host are, by default.
_SCALE_UP_FACTOR = 8


class RailKeys(ClosKeys):
    xpus_per_host: Annotated[int, counted(1, 256)] = 8
    """rail: also the number of rails."""
    hosts_per_segment: Annotated[int, counted(1, MAX_SWITCHES)] = ABSENT
    """rail: the hosts that share ToRs. By default, all."""
    tors: Annotated[int, counted(1, 8)] = 1
    """rail: how many ToRs each NIC is cabled to."""
    scale_up: LinkKeys = ABSENT
    """rail: other link keys for the cables inside a host. By default, eight times the rate."""


class Rail(Clos):
    key = "rail"
    order = 6
    takes = ("xpus_per_host", "hosts_per_segment", "tors", "planes", "spines", "scale_up", "uplinks")

    entry: RailKeys

    def build_wiring(self, document: Document) -> Wiring:
        self._check(document)
        entry = self.entry
        rails = min(entry.xpus_per_host, entry.xpus)
        hosts = math.ceil(entry.xpus / rails)
        hosts_per_segment = min(entry.hosts_per_segment or hosts, hosts)
        tor_count = math.ceil(hosts / hosts_per_segment) * rails * entry.tors
        spines_per_plane = hosts_per_segment if entry.spines is None else entry.spines
        host_switch_count = 0 if self.is_beside_scale_up else hosts
        tiers = {"sw": host_switch_count, "tor": tor_count, "spine": entry.planes * spines_per_plane}
        scale_up_cables = entry.xpus if host_switch_count else 0
        cables = scale_up_cables + entry.xpus * entry.tors + tor_count * spines_per_plane
        require_within_limits(document, switches=sum(tiers.values()), cables=cables)

        wiring, (host_switches, tors, spines) = wiring_in_tiers(entry.xpus, tiers)
        wiring.server_of = [xpu // rails for xpu in range(entry.xpus)]
        for nic in wiring.nics:
            host, rail = divmod(nic, rails)
            if host_switches:
                wiring.add_cable(nic, host_switches[host], CableRole.SCALE_UP)
            segment = host // hosts_per_segment
            first_tor = (segment * rails + rail) * entry.tors
            for tor in tors[first_tor : first_tor + entry.tors]:
                wiring.add_cable(nic, tor)
        for index, tor in enumerate(tors):
            plane = index % entry.planes
            for spine in spines[plane * spines_per_plane : (plane + 1) * spines_per_plane]:
                wiring.add_cable(tor, spine, CableRole.UPLINKS)
        return wiring

    def _check(self, document: Document) -> None:
        entry = self.entry
        rails = entry.xpus_per_host
        if entry.xpus % rails and not self.is_beside_scale_up:
            what = f"hosts of {rails}"
            raise wrong_count_error(document, what, entry.xpus, fits=lambda xpus: xpus % rails == 0)
        if entry.planes not in (1, entry.tors):
            problem = f"{entry.planes} planes need as many ToRs for each NIC, and shape.tors is {entry.tors}"
            remedy = "set shape.planes to 1, or make the two agree"
            raise document.error(("shape", "planes"), f"{problem}; {remedy}")

    def changes_by_role(self, usual: LinkSettings) -> dict[CableRole, dict[str, Any]]:
        given = self.entry.scale_up.given() if self.entry.scale_up else {}
        scale_up = {"rate": _SCALE_UP_FACTOR * usual.rate} | given
        return super().changes_by_role(usual) | {CableRole.SCALE_UP: scale_up}

    def bisection_orders(self) -> list[list[int]]:
        """Half of the rails on each side."""
        return [sorted(range(self.entry.xpus), key=lambda xpu: xpu % self.entry.xpus_per_host)]
