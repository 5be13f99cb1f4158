"""The two xPUs that are the most cables apart."""

from __future__ import annotations

from dataclasses import dataclass

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.bitsets import bitset_of, full_bitset, lowest_in
from fabriclab.orchestrator.topology.analysis.cabling import attachments_of


@dataclass(frozen=True)
class LongestPath:
    cables: int
    between: tuple[int, int]


def longest_path_of(wiring: Wiring) -> LongestPath | None:
    """None for a lone xPU. A breadth-first search goes out from all xPUs at once, with a bit for each.

    One search from each, as networkx would do it, takes minutes on a large pod.
    """
    if wiring.xpus < 2:
        return None
    attachments = attachments_of(wiring)
    everyone = full_bitset(wiring.xpus)
    # By address, the xPUs that it leads to within `cables`. A NIC does not forward, so leads only to its own.
    leads_to = [0] * len(wiring.names)
    for xpu, address in enumerate(attachments):
        leads_to[address] = bitset_of([xpu])

    def one_cable_further(address: int) -> int:
        xpus = leads_to[address]
        for far in wiring.neighbours[address]:
            xpus |= leads_to[far]
        return xpus

    cables = 0
    # Each xPU that does not yet reach all the others, paired with the first of those that it lacks.
    apart = [(xpu, lowest_in(everyone & ~bitset_of([xpu]))) for xpu in wiring.nics]
    while apart:
        cables += 1
        longest = LongestPath(cables, between=apart[0])
        lacking = ((xpu, everyone & ~one_cable_further(attachments[xpu])) for xpu, _ in apart)
        apart = [(xpu, lowest_in(others)) for xpu, others in lacking if others]
        further = {switch: one_cable_further(switch) for switch in wiring.switches}
        for switch, xpus in further.items():
            leads_to[switch] = xpus
    return longest
