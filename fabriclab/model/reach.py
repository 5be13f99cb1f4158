"""Which xPUs have a path between them.

Only switches forward, so a path never passes through a NIC. The switches fall into *islands*, their connected
components. Two xPUs have a path if their NICs are cabled to each other or to a common island.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

from fabriclab.model.channels import cable_of
from fabriclab.model.wiring import Wiring


class Reach:
    def __init__(self, wiring: Wiring, dead_channels: Collection[int] = ()) -> None:
        """A cable that is dead in one direction is no path, since acknowledgements need the other."""
        dead_cables = {cable_of(channel) for channel in dead_channels}
        self._neighbours = [
            {far for far, channels in each.items() if not dead_cables.issuperset(map(cable_of, channels))}
            for each in wiring.neighbours
        ]
        island_of = self._number_islands(wiring)
        # By xPU, the islands that its NIC is cabled to.
        self._islands = [
            frozenset(island_of[far] for far in self._neighbours[nic] if wiring.is_switch(far))
            for nic in wiring.nics
        ]

    def joins(self, first: int, second: int) -> bool:
        if first == second or second in self._neighbours[first]:
            return True
        return not self._islands[first].isdisjoint(self._islands[second])

    def stranded_pair(self) -> tuple[int, int] | None:
        """Two xPUs with no path between them, the more isolated one first. None if all have one."""
        xpus_on: dict[frozenset[int], list[int]] = {}
        for xpu, islands in enumerate(self._islands):
            xpus_on.setdefault(islands, []).append(xpu)
        for one, other in itertools.combinations_with_replacement(xpus_on, 2):
            if not one.isdisjoint(other):
                continue
            for pair in itertools.product(xpus_on[other], xpus_on[one]):
                if not self.joins(*pair):
                    first, second = sorted(pair, key=self._count_reachable)
                    return first, second
        return None

    def _number_islands(self, wiring: Wiring) -> dict[int, int]:
        """By switch, the address of the first switch of its island."""
        island_of: dict[int, int] = {}
        for start in wiring.switches:
            if start in island_of:
                continue
            island_of[start] = start
            frontier = [start]
            while frontier:
                for far in self._neighbours[frontier.pop()]:
                    if wiring.is_switch(far) and far not in island_of:
                        island_of[far] = start
                        frontier.append(far)
        return island_of

    def _count_reachable(self, xpu: int) -> int:
        return sum(1 for other in range(len(self._islands)) if self.joins(xpu, other))
