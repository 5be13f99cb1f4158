"""The two xPUs that are the most cables apart.

A breadth-first search goes out from all xPUs at once, with a bit for each. One search from each, as networkx
would do it, takes minutes on a large pod.
"""

from __future__ import annotations

from dataclasses import dataclass

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.bitsets import bitset_of, full_bitset, lowest_in
from fabriclab.orchestrator.topology.analysis.cabling import attachments_of


@dataclass(frozen=True)
class LongestPath:
    cables: int
    between: tuple[int, int]


@dataclass(frozen=True)
class Diameter:
    # None for a lone xPU.
    longest: LongestPath | None
    # Two xPUs that no network joins, so that their data is relayed. None if there are none.
    relayed: tuple[int, int] | None


def diameter_of(wiring: Wiring) -> Diameter:
    """Paths through relays count only for the pairs that have no other."""
    everyone = full_bitset(wiring.xpus)
    lacking = {xpu: everyone & ~bitset_of([xpu]) for xpu in range(wiring.xpus)}
    direct, lacking = _search(wiring, lacking, xpus_forward=False)
    if not lacking or not wiring.has_relays:
        return Diameter(direct, relayed=None)
    through_relays, _ = _search(wiring, lacking, xpus_forward=True)
    longest = max(filter(None, [direct, through_relays]), key=lambda path: path.cables, default=None)
    first = min(lacking)
    return Diameter(longest, relayed=(first, lowest_in(lacking[first])))


def _search(
    wiring: Wiring, lacking: dict[int, int], *, xpus_forward: bool
) -> tuple[LongestPath | None, dict[int, int]]:
    """`lacking` has, by xPU, the others to look for. Gives the furthest one found, and those not found."""
    attachments = attachments_of(wiring)
    ends_of = [[attachments[nic] for nic in wiring.nics_of(xpu)] for xpu in range(wiring.xpus)]
    # By address, the xPUs that it leads to within `cables`.
    leads_to = [0] * len(wiring.names)
    for xpu, ends in enumerate(ends_of):
        itself = bitset_of([xpu])
        for end in ends:
            leads_to[end] = itself

    def one_cable_further(addresses: list[int]) -> int:
        xpus = 0
        for address in addresses:
            xpus |= leads_to[address]
            for far in wiring.neighbours[address]:
                xpus |= leads_to[far]
        return xpus

    longest = None
    cables = 0
    while lacking:
        cables += 1
        still_lacking = {}
        for xpu, wanted in lacking.items():
            found = wanted & one_cable_further(ends_of[xpu])
            if found and (longest is None or longest.cables < cables):
                longest = LongestPath(cables, between=(xpu, lowest_in(found)))
            if found != wanted:
                still_lacking[xpu] = wanted & ~found
        lacking = still_lacking
        further = {switch: one_cable_further([switch]) for switch in wiring.switches}
        if xpus_forward:
            for ends in ends_of:
                further.update(dict.fromkeys(ends, one_cable_further(ends)))
        if all(leads_to[address] == xpus for address, xpus in further.items()):
            break
        for address, xpus in further.items():
            leads_to[address] = xpus
    return longest, lacking
