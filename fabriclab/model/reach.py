"""Which xPUs can reach each other while some cables are dead: over one network, or through relays."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of
from fabriclab.model.ways import Connectivity, Ways, pair_of
from fabriclab.model.wiring import Wiring


def connectivity_of(wiring: Wiring, network: NetworkId, dead_cables: Collection[int] = ()) -> Connectivity:
    def neighbours(address: int) -> list[int]:
        return [
            far
            for far, channels in wiring.neighbours[address].items()
            if any(cable_of(channel) not in dead_cables for channel in channels)
        ]

    # By switch, the address of the first switch of its island.
    island_of: dict[int, int] = {}
    for start in wiring.switches_in(network):
        frontier = [] if start in island_of else [start]
        island_of.setdefault(start, start)
        while frontier:
            for far in neighbours(frontier.pop()):
                if wiring.is_switch(far) and far not in island_of:
                    island_of[far] = start
                    frontier.append(far)

    islands = []
    cabled: set[tuple[int, int]] = set()
    for xpu, nic in enumerate(wiring.nics_in(network)):
        around = neighbours(nic)
        islands.append(frozenset(island_of[far] for far in around if wiring.is_switch(far)))
        cabled.update(pair_of(xpu, wiring.xpu_of(far)) for far in around if wiring.is_nic(far))
    return Connectivity(islands, frozenset(cabled))


class Reach:
    def __init__(
        self,
        wiring: Wiring,
        dead_channels: Collection[int] = (),
        dead_nics: Collection[int] = (),
        jobs: Sequence[Sequence[int]] = (),
    ) -> None:
        """A cable that is dead in one direction is no path, since acknowledgements need the other.

        `dead_nics` are out even if their cables have light, as those of a NIC that has restarted do.
        `jobs` has the xPUs of each job, for `pair_parted_in`. None of them relays for another job.
        """
        dead_cables = {cable_of(channel) for channel in dead_channels}
        self._wiring = wiring
        self._jobs = jobs if wiring.has_relays and len(jobs) > 1 else ()
        self._networks = [
            replace(
                connectivity_of(wiring, network, dead_cables),
                dead=frozenset(wiring.xpu_of(nic) for nic in dead_nics if wiring.network_of(nic) is network),
            )
            for network in wiring.network_ids
        ]
        self._ways = Ways(self._networks, wiring.domain_of if wiring.has_relays else ())

    def joins(self, first: int, second: int, barred: Collection[int] = ()) -> bool:
        """`barred` are the xPUs that may not relay, since they belong to other jobs."""
        if self._wiring.has_relays:
            return self._ways.find(first, second, barred) is not None
        return self._networks[NetworkId.SCALE_OUT].joins(first, second)

    def stranded_pair(self) -> tuple[int, int] | None:
        """Two xPUs that cannot reach each other, the more isolated one first. None if there are none."""
        # xPUs on the same islands stand for each other, unless relays make their domains matter too.
        xpus_on: dict[frozenset[int], list[int]] = {}
        for xpu in self._samples() if self._wiring.has_relays else range(self._wiring.xpus):
            xpus_on.setdefault(self._networks[NetworkId.SCALE_OUT].islands[xpu], []).append(xpu)
        for one, other in itertools.combinations_with_replacement(xpus_on, 2):
            if not one.isdisjoint(other):
                continue
            for pair in itertools.product(xpus_on[other], xpus_on[one]):
                if not self.joins(*pair):
                    first, second = sorted(pair, key=self._count_reachable)
                    return first, second
        return None

    def pair_parted_in(self, later: Reach) -> tuple[int, int] | None:
        """Two xPUs that are joined here but not in `later`, the more isolated one first."""
        for xpus in (None, *self._jobs):
            barred = {xpu for job in self._jobs if xpus and job is not xpus for xpu in job}
            if self._wiring.has_relays:
                pairs = self._spanning_pairs(xpus or range(self._wiring.xpus), barred)
            else:
                pairs = self._pairs_on_other_islands(later)
            for pair in pairs:
                if self.joins(*pair, barred) and not later.joins(*pair, barred):
                    first, second = sorted(pair, key=later._count_reachable)
                    return first, second
        return None

    def _spanning_pairs(self, xpus: Sequence[int], barred: Collection[int]) -> Iterator[tuple[int, int]]:
        """Two xPUs that both reach a third can relay through it, so each is paired with only one."""
        firsts: list[int] = []
        for xpu in xpus:
            first = next((each for each in firsts if self.joins(each, xpu, barred)), None)
            if first is None:
                firsts.append(xpu)
            else:
                yield first, xpu

    def _pairs_on_other_islands(self, later: Reach) -> Iterator[tuple[int, int]]:
        """Without relays: the pairs that share an island or a cable here, but not in `later`."""
        now, then = (reach._networks[NetworkId.SCALE_OUT] for reach in (self, later))
        alike: dict[tuple[frozenset[int], frozenset[int]], list[int]] = {}
        for xpu in range(self._wiring.xpus):
            if xpu not in now.dead:
                alike.setdefault((now.islands[xpu], then.islands[xpu]), []).append(xpu)
        for one, other in itertools.combinations_with_replacement(alike, 2):
            if not one[0].isdisjoint(other[0]) and one[1].isdisjoint(other[1]):
                yield from itertools.product(alike[one], alike[other])
        yield from sorted(now.cabled - then.cabled)

    def _samples(self) -> list[int]:
        """The xPUs of two domains of each kind. Domains are of a kind if they are cabled alike."""
        if any(network.cabled for network in self._networks):
            return list(range(self._wiring.xpus))
        members: dict[int, list[int]] = {}
        for xpu, domain in enumerate(self._wiring.domain_of):
            members.setdefault(domain, []).append(xpu)
        kinds: dict[tuple[object, ...], list[list[int]]] = {}
        scale_out = self._networks[NetworkId.SCALE_OUT]
        for xpus in members.values():
            is_whole = all(self._ways.best_leg(xpus[0], xpu) for xpu in xpus)
            kind = tuple(scale_out.islands[xpu] for xpu in xpus) if is_whole else (xpus[0],)
            kinds.setdefault(kind, []).append(xpus)
        return sorted(xpu for domains in kinds.values() for xpus in domains[:2] for xpu in xpus)

    def _count_reachable(self, xpu: int) -> int:
        """Those that it reaches without a relay."""
        return sum(1 for other in range(self._wiring.xpus) if self._ways.best_leg(xpu, other))
