"""Which spare takes the place of which lost xPU.

The ranks of a server that is lost stay together, each on its rail, so that their traffic takes the same kind
of path as before. A single xPU is replaced as near as can be, and a whole spare server is broken up last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from fabriclab.model.wiring import Wiring


class SpareChoice:
    def __init__(self, wiring: Wiring, spares: Iterable[int], has_bad_cable: Callable[[int], bool]) -> None:
        self._wiring = wiring
        self._free = list(spares)
        self._bad = set(filter(has_bad_cable, self._free))
        # By xPU, its place in its server, which is its rail.
        self._rail = {xpu: rail for xpus in wiring.xpus_by_server for rail, xpu in enumerate(xpus)}

    def replace(self, lost: list[int], staying: Collection[int]) -> dict[int, int]:
        """The spare for each lost xPU, in their order. There must be enough."""
        spare_for: dict[int, int] = {}
        with_survivors = self._by_server(staying)
        for server, xpus in self._by_server(lost).items():
            if server not in with_survivors and len(xpus) > 1:
                spare_for |= self._take_server(xpus)
        # Spares in their own domain are given out first, so that no other xPU takes one from its neighbour.
        domain_of = self._wiring.domain_of
        spare_domains = {domain_of[spare] for spare in self._free}
        for xpu in sorted(lost, key=lambda each: domain_of[each] not in spare_domains):
            if xpu not in spare_for:
                spare_for[xpu] = self._take_single(xpu)
        return {xpu: spare_for[xpu] for xpu in lost}

    def _by_server(self, xpus: Iterable[int]) -> dict[int, list[int]]:
        """It is empty on a fabric that has no servers."""
        by_server = defaultdict(list)
        if server_of := self._wiring.server_of:
            for xpu in xpus:
                by_server[server_of[xpu]].append(xpu)
        return by_server

    def _take_server(self, lost: list[int]) -> dict[int, int]:
        """Empty if no one server has enough spares."""
        rails = {self._rail[xpu] for xpu in lost}

        def drawbacks(spares: list[int]) -> tuple[int, int, int]:
            missing_rails = rails.difference(self._rail[spare] for spare in spares)
            return len(missing_rails), len(self._bad.intersection(spares)), len(spares)

        roomy = [spares for spares in self._by_server(self._free).values() if len(spares) >= len(lost)]
        if not roomy:
            return {}
        by_rail = {self._rail[spare]: spare for spare in min(roomy, key=drawbacks)}
        spare_for = {xpu: by_rail.pop(self._rail[xpu]) for xpu in lost if self._rail[xpu] in by_rail}
        off_their_rails = [xpu for xpu in lost if xpu not in spare_for]
        spare_for.update(zip(off_their_rails, by_rail.values(), strict=False))
        for spare in spare_for.values():
            self._free.remove(spare)
        return spare_for

    def _take_single(self, xpu: int) -> int:
        wiring = self._wiring
        in_whole_servers = {
            spare
            for server, spares in self._by_server(self._free).items()
            if len(spares) > 1 and len(spares) == len(wiring.xpus_by_server[server])
            for spare in spares
        }

        def drawbacks(spare: int) -> tuple[bool, ...]:
            """The worst comes first."""
            return (
                spare in in_whole_servers,
                spare in self._bad,
                wiring.domain_of[spare] != wiring.domain_of[xpu],
                self._rail.get(spare) != self._rail.get(xpu),
            )

        spare = min(self._free, key=drawbacks)
        self._free.remove(spare)
        return spare
