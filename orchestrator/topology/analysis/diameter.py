"""The two xPUs that are the most cables apart."""

from __future__ import annotations

from dataclasses import dataclass

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.analysis.cabling import homes_of, lowest


@dataclass(frozen=True)
class LongestPath:
    cables: int
    between: tuple[int, int]


def longest_path_of(wiring: Wiring) -> LongestPath | None:
    """None for a lone xPU. The search goes out from all xPUs at once, with a bit for each.

    One search from each, as networkx would do it, takes minutes on a large pod.
    """
    homes = homes_of(wiring)
    everyone = (1 << wiring.xpus) - 1
    # By address, the xPUs that it leads to within `cables`. A NIC does not forward, so leads only to its own.
    leads_to = [0] * len(wiring.names)
    for xpu, home in enumerate(homes):
        leads_to[home] = 1 << xpu

    def one_further(address: int) -> int:
        xpus = leads_to[address]
        for far in wiring.neighbours[address]:
            xpus |= leads_to[far]
        return xpus

    longest = None
    cables = 0
    short_of = {xpu: lowest(everyone ^ 1 << xpu) for xpu in range(wiring.xpus) if wiring.xpus > 1}
    while short_of:
        cables += 1
        longest = LongestPath(cables, next(iter(short_of.items())))
        short_of = {xpu: lowest(left) for xpu in short_of if (left := everyone ^ one_further(homes[xpu]))}
        leads_to[wiring.xpus :] = [one_further(switch) for switch in wiring.switches]
    return longest
