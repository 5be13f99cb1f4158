"""Which xPUs have a path between them. Only switches forward, so a path never passes through a NIC."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from fabriclab.model.wiring import Wiring


class Reach:
    def __init__(self, wiring: Wiring, dead_channels: Collection[int] = ()) -> None:
        """A cable that is dead in one direction is no path, since acknowledgements need the other."""
        dead_cables = {channel >> 1 for channel in dead_channels}
        self._neighbours = [
            {far for far, channels in near.items() if any(c >> 1 not in dead_cables for c in channels)}
            for near in wiring.neighbours
        ]
        island_of: dict[int, int] = {}
        for start in wiring.switches:
            frontier = [] if start in island_of else [start]
            island_of.setdefault(start, start)
            while frontier:
                for far in self._neighbours[frontier.pop()]:
                    if far in wiring.switches and far not in island_of:
                        island_of[far] = start
                        frontier.append(far)
        self._islands = [
            frozenset(island_of[far] for far in self._neighbours[nic] if far in island_of)
            for nic in range(wiring.xpus)
        ]

    def joins(self, first: int, second: int) -> bool:
        if first == second or second in self._neighbours[first]:
            return True
        return not self._islands[first].isdisjoint(self._islands[second])

    def stranded_pair(self) -> tuple[int, int] | None:
        """Two xPUs with no path between them, the more isolated one first."""
        alike: dict[frozenset[int], list[int]] = {}
        for xpu, islands in enumerate(self._islands):
            alike.setdefault(islands, []).append(xpu)
        for one, other in itertools.combinations_with_replacement(alike, 2):
            if one.isdisjoint(other):
                for pair in itertools.product(alike[other], alike[one]):
                    if not self.joins(*pair):
                        first, second = sorted(pair, key=self._reachable)
                        return first, second
        return None

    def _reachable(self, xpu: int) -> int:
        return sum(self.joins(xpu, other) for other in range(len(self._islands)))
