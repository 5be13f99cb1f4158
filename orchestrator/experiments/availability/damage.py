"""What some failed parts leave of a fabric: the cables that are out, and the xPUs that still meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import cable_of
from fabriclab.model.reach import connectivity_of
from fabriclab.model.ways import Connectivity, Ways
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, devices_lost_with
from fabriclab.orchestrator.topology.loading.load import Topology


class Intact:
    """What is worked out once for a topology, so that a state costs little more than its failures do."""

    def __init__(self, topology: Topology) -> None:
        wiring = topology.wiring
        self.wiring = wiring
        self.shut = frozenset(topology.survey.shut)
        # By network.
        self.connectivity = [connectivity_of(wiring, each, self.shut) for each in wiring.network_ids]
        # By switch, the switches that it has a working cable to.
        self.trunks = {switch: self.switches_next_to(switch, self.shut) for switch in wiring.switches}
        self.island_of = {switch: min(island) for island in _islands(self.trunks) for switch in island}

    def switches_next_to(self, address: int, without: Collection[int]) -> set[int]:
        return {
            far
            for far, channels in self.wiring.neighbours[address].items()
            if self.wiring.is_switch(far) and any(cable_of(each) not in without for each in channels)
        }


def _islands(trunks: dict[int, set[int]]) -> list[set[int]]:
    """The connected components of the switches."""
    islands = []
    left = set(trunks)
    while left:
        island = frontier = {left.pop()}
        while frontier := set().union(*(trunks[switch] for switch in frontier)) - island:
            island = island | frontier
        left -= island
        islands.append(island)
    return islands


class Damage:
    def __init__(self, intact: Intact, failed: Collection[Part]) -> None:
        wiring = intact.wiring
        self._intact = intact
        self._wiring = wiring
        devices = {device for part in failed for device in devices_lost_with(wiring, part)}
        self.dead_xpus = frozenset(filter(wiring.is_xpu, devices))
        self.dead_addresses = wiring.addresses_of(devices)
        self._broken = {part.number for part in failed if part.kind is PartKind.CABLE}
        self._broken.update(cable for address in self.dead_addresses for cable in wiring.cables_at(address))
        # Those that pass nothing, with the ones that bring-up has shut.
        self.cables = intact.shut | self._broken

    @cached_property
    def touched(self) -> set[int]:
        """The addresses that have lost a cable."""
        return {end for cable in self._broken for end in self._wiring.ends(cable)}

    def has_lost_a_trunk(self, network: NetworkId) -> bool:
        """Whether a cable between two of its switches is broken."""
        wiring = self._wiring
        own = (cable for cable in self._broken if wiring.network_of_cable(cable) is network)
        return any(all(map(wiring.is_switch, wiring.ends(cable))) for cable in own)

    def connectivity(self, network: NetworkId) -> Connectivity:
        """What the network's manager tells the xPUs."""
        wiring = self._wiring
        intact = self._intact
        planned = intact.connectivity[network]
        nics = [each for each in self.touched if wiring.is_nic(each) and wiring.network_of(each) is network]
        dead = frozenset(wiring.xpu_of(nic) for nic in self.dead_addresses.intersection(nics))
        if planned.cabled or self._splits_an_island(network):
            return replace(connectivity_of(wiring, network, self.cables), dead=dead)
        islands = planned.islands.copy()
        for nic in nics:
            switches = intact.switches_next_to(nic, self.cables)
            islands[wiring.xpu_of(nic)] = frozenset(intact.island_of[switch] for switch in switches)
        return Connectivity(islands, dead=dead)

    def _splits_an_island(self, network: NetworkId) -> bool:
        """Whether two living switches that had a path have lost it."""
        intact = self._intact
        switches = self._wiring.switches_in(network)
        touched = [each for each in self.touched if each in switches and intact.trunks[each]]
        left = {switch: intact.switches_next_to(switch, self.cables) for switch in touched}
        if all(trunks == intact.trunks[switch] for switch, trunks in left.items()):
            return False
        living = [switch for switch in switches if switch not in self.dead_addresses]
        islands = _islands({switch: left.get(switch, intact.trunks[switch]) for switch in living})
        return len(islands) > len({intact.island_of[switch] for switch in living})

    def unusable(self, xpus: Sequence[int]) -> frozenset[int]:
        """Those of these xPUs that are dead, or are outside the largest set in which all reach each other."""
        wiring = self._wiring
        networks = [self.connectivity(network) for network in wiring.network_ids]
        ways = Ways(networks, wiring.domain_of)
        living = [xpu for xpu in xpus if xpu not in self.dead_xpus]
        best: list[int] = []
        while len(living) > len(best):
            joined = self._joined_set(living, networks[NetworkId.SCALE_OUT], ways)
            if len(joined) == len(living) and not best:
                return self.dead_xpus.intersection(xpus)
            best = max(best, joined, key=len)
            living = sorted(set(living).difference(joined))
        return frozenset(xpus).difference(best)

    def _joined_set(self, xpus: Iterable[int], scale_out: Connectivity, ways: Ways) -> list[int]:
        """Some that all reach each other. It grows from the most that are cabled alike.

        Reaching is not transitive on one network: two xPUs that have lost different planes both reach the
        rest, but not each other. So each is held against one of every kind that has been let in.
        """
        wiring = self._wiring
        has_way = ways.find if wiring.has_relays else ways.best_leg
        alike: dict[frozenset[int], list[int]] = defaultdict(list)
        for xpu in xpus:
            alike[scale_out.islands[xpu]].append(xpu)
        joined: list[int] = []
        witnesses: list[int] = []
        # The islands that all the witnesses are on. One of them saves asking each.
        common = frozenset[int]().union(*alike)
        for islands in sorted(alike, key=lambda each: (not each, -len(alike[each]), -len(each))):
            members = alike[islands]
            if islands & common or (islands and all(scale_out.joins(members[0], each) for each in witnesses)):
                joined += members
                witnesses.append(members[0])
                common &= islands
                continue
            has_witness = False
            for xpu in members:
                if all(has_way(xpu, each) for each in witnesses):
                    joined.append(xpu)
                    # With two networks, relays join whatever is connected, so one witness is enough.
                    is_of_new_kind = not has_witness or not islands or xpu in self.touched
                    if not witnesses or (is_of_new_kind and not wiring.has_two_networks):
                        witnesses.append(xpu)
                        common &= islands
                        has_witness = True
        return joined
