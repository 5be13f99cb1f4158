"""`rail`: a rail-optimised fabric, as in HPN.

The xPUs of a host share a scale-up switch. Hosts are grouped into segments, and the nth xPUs of a segment's
hosts form a rail, which shares its top-of-rack switches (ToRs). Each ToR is cabled to every spine of a plane.
With `radix`, the segments and spines are sized so that nothing blocks, with cores if those are needed.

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
from fabriclab.orchestrator.topology.shapes.spine_tiers import SpineTiers, non_blocking, one_cable_to_each

# How many times faster than the other cables those inside a host are, by default.
_SCALE_UP_FACTOR = 8


class RailKeys(ClosKeys):
    xpus_per_host: Annotated[int, counted(1, 256)] = 8
    """rail: also the number of rails."""
    hosts_per_segment: Annotated[int, counted(1, MAX_SWITCHES)] = ABSENT
    """rail: the hosts that share ToRs. By default, all, or half of the radix."""
    tors: Annotated[int, counted(1, 8)] = 1
    """rail: how many ToRs each NIC is cabled to."""
    scale_up: LinkKeys = ABSENT
    """rail: other link keys for the cables inside a host. By default, eight times the rate."""


class Rail(Clos):
    key = "rail"
    order = 6
    takes = ("xpus_per_host", "hosts_per_segment", "tors", "planes", "spines", "radix", "scale_up", "uplinks")

    entry: RailKeys

    def build_wiring(self, document: Document) -> Wiring:
        self._check(document)
        entry = self.entry
        rails = min(entry.xpus_per_host, entry.xpus)
        hosts = math.ceil(entry.xpus / rails)
        most_hosts = entry.radix // 2 if entry.radix else hosts
        hosts_per_segment = min(entry.hosts_per_segment or most_hosts, hosts)
        tor_count = math.ceil(hosts / hosts_per_segment) * rails * entry.tors
        plane = self._tiers_of_a_plane(tor_count // entry.planes, hosts_per_segment, document)
        host_switch_count = 0 if self.is_beside_scale_up else hosts
        tiers = {
            "sw": host_switch_count,
            "tor": tor_count,
            "spine": entry.planes * plane.spines,
            "core": entry.planes * plane.cores,
        }
        scale_up_cables = entry.xpus if host_switch_count else 0
        cables = scale_up_cables + entry.xpus * entry.tors + entry.planes * plane.cables
        require_within_limits(document, switches=sum(tiers.values()), cables=cables)

        wiring, (host_switches, tors, spines, cores) = wiring_in_tiers(entry.xpus, tiers)
        wiring.server_of = [xpu // rails for xpu in range(entry.xpus)]
        for nic in wiring.nics:
            host, rail = divmod(nic, rails)
            if host_switches:
                wiring.add_cable(nic, host_switches[host], CableRole.SCALE_UP)
            segment = host // hosts_per_segment
            first_tor = (segment * rails + rail) * entry.tors
            for tor in tors[first_tor : first_tor + entry.tors]:
                wiring.add_cable(nic, tor)
        spines_by_plane = _in_equal_parts(spines, entry.planes)
        for index, tor in enumerate(tors):
            index_in_plane, its_plane = divmod(index, entry.planes)
            plane.cable_leaf(wiring, tor, index_in_plane, spines_by_plane[its_plane])
        for its_spines, its_cores in zip(spines_by_plane, _in_equal_parts(cores, entry.planes), strict=True):
            plane.cable_spines(wiring, its_spines, its_cores)
        return wiring

    def _tiers_of_a_plane(self, tors: int, hosts_per_segment: int, document: Document) -> SpineTiers:
        entry = self.entry
        if entry.spines is not None:
            return one_cable_to_each(tors, entry.spines)
        if entry.radix is None:
            return one_cable_to_each(tors, spines=hosts_per_segment)
        if 2 * hosts_per_segment > entry.radix:
            problem = f"a ToR of {entry.radix} ports cannot serve {hosts_per_segment} hosts without blocking"
            remedy = f"use {entry.radix // 2} or fewer, a larger shape.radix, or give shape.spines"
            raise document.error(("shape", "hosts_per_segment"), f"{problem}; {remedy}", [("shape", "radix")])
        tiers = non_blocking(tors, downlinks=hosts_per_segment, radix=entry.radix)
        if tiers is None:
            problem = f"three tiers of switches with {entry.radix} ports cannot join {tors:,} ToRs"
            remedy = "use fewer xPUs, or a larger shape.radix"
            raise document.error(("shape", "xpus"), f"{problem}; {remedy}", [("shape", "radix")])
        return tiers

    def _check(self, document: Document) -> None:
        entry = self.entry
        rails = entry.xpus_per_host
        if entry.xpus % rails and not self.is_beside_scale_up:
            what = f"hosts of {rails}"
            raise wrong_count_error(document, what, entry.xpus, fits=lambda xpus: xpus % rails == 0)
        if entry.planes not in (1, entry.tors):
            problem = f"{entry.planes} planes need as many ToRs for each NIC, and shape.tors is {entry.tors}"
            remedy = "set shape.planes to 1, or make the two agree"
            raise document.error(("shape", "planes"), f"{problem}; {remedy}", [("shape", "tors")])

    def changes_by_role(self, usual: LinkSettings) -> dict[CableRole, dict[str, Any]]:
        given = self.entry.scale_up.given() if self.entry.scale_up else {}
        scale_up = {"rate": _SCALE_UP_FACTOR * usual.rate} | given
        return super().changes_by_role(usual) | {CableRole.SCALE_UP: scale_up}

    def bisection_orders(self) -> list[list[int]]:
        """Half of the rails on each side."""
        return [sorted(range(self.entry.xpus), key=lambda xpu: xpu % self.entry.xpus_per_host)]


def _in_equal_parts(switches: range, parts: int) -> list[range]:
    size = len(switches) // parts
    return [switches[part * size : (part + 1) * size] for part in range(parts)]
