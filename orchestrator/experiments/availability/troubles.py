"""Splits a state into *troubles*: sets of failures and moves that lie close together, and far from the rest.

A large fabric always has a dozen things wrong with it, and never the same dozen twice. But it has only a few
kinds of trouble, and a step waits for its slowest flow, so the worst trouble sets its time.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from fabriclab.model.addresses import NetworkId
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind

_Unusable = Callable[[Collection[Part]], frozenset[int]]


class Family(enum.Enum):
    """Troubles of different families may slow different calls of a step, and their delays then add up."""

    SCALE_UP = enum.auto()
    SCALE_OUT = enum.auto()
    # The ranks of one server are together on another.
    MOVED_SERVER = enum.auto()
    # Ranks have left their neighbours. That changes the job's rings and trees as a whole.
    MOVED_RANKS = enum.auto()


class Trouble(NamedTuple):
    family: Family
    failed: frozenset[Part]
    # By rank, the spare that it is on.
    moves: dict[int, int]
    # Whether those include the ranks that have left their neighbours. A trouble has all of them or none.
    is_scattered: bool = False


class _Cluster(NamedTuple):
    parts: frozenset[Part]
    # The hosts that lose a cable with them, and the switches that lose one to another switch.
    hosts: set[int]
    switches: set[int]


class Splitter:
    def __init__(self, wiring: Wiring, home: tuple[int, ...], unusable: _Unusable) -> None:
        """`unusable` gives the xPUs that some parts kill or cut off."""
        self._unusable = unusable
        self._wiring = wiring
        self._home = home
        # By xPU, its server, or itself where there are none.
        self._host_of = wiring.server_of or list(range(wiring.xpus))
        self._ranks_in: dict[int, list[int]] = defaultdict(list)
        for rank, xpu in enumerate(home):
            self._ranks_in[self._host_of[xpu]].append(rank)

    def split(self, failed: Collection[Part], moves: Mapping[int, int]) -> list[Trouble]:
        """The job can run with any of them alone.

        A dead xPU shows only in the move of its rank, and a failure inside a host with no rank not at all.
        """
        troubles = self._moves_alone(moves)
        scattered = next((each.moves for each in troubles if each.is_scattered), {})
        on_spares = {self._host_of[xpu] for xpu in moves.values()}
        for cluster in self._clusters(sorted(part for part in failed if not self._is_a_dead_host(part))):
            has_ranks_at_home = self._has_ranks_at_home(cluster.hosts, moves)
            if not (cluster.switches or has_ranks_at_home or cluster.hosts & on_spares):
                continue
            # Ranks that are still at home there stand for those that have come or gone.
            own = {} if has_ranks_at_home else self._moves_at(cluster.hosts, moves)
            if moves and (unusable := self._unusable(cluster.parts)):
                own |= {rank: xpu for rank, xpu in moves.items() if self._home[rank] in unusable}
            is_scattered = not own.keys().isdisjoint(scattered)
            is_scale_up = all(self._network_of(part) is NetworkId.SCALE_UP for part in cluster.parts)
            family = Family.SCALE_UP if is_scale_up else Family.SCALE_OUT
            troubles.append(
                Trouble(family, cluster.parts, own | scattered if is_scattered else own, is_scattered)
            )
        return troubles

    def _has_ranks_at_home(self, hosts: set[int], moves: Mapping[int, int]) -> bool:
        return any(rank not in moves for host in hosts for rank in self._ranks_in.get(host, ()))

    def _is_a_dead_host(self, part: Part) -> bool:
        is_only_nic = part.kind is PartKind.NIC and not self._wiring.has_two_networks
        return is_only_nic or part.kind in (PartKind.XPU, PartKind.SERVER)

    def _moves_alone(self, moves: Mapping[int, int]) -> list[Trouble]:
        by_host: dict[int, dict[int, int]] = defaultdict(dict)
        for rank, xpu in moves.items():
            by_host[self._host_of[self._home[rank]]][rank] = xpu
        troubles = []
        scattered: dict[int, int] = {}
        for host, own in by_host.items():
            is_together = len({self._host_of[xpu] for xpu in own.values()}) == 1
            if is_together and len(own) == len(self._ranks_in[host]) > 1:
                troubles.append(Trouble(Family.MOVED_SERVER, frozenset(), own))
            else:
                scattered |= own
        if scattered:
            troubles.append(Trouble(Family.MOVED_RANKS, frozenset(), scattered, is_scattered=True))
        return troubles

    def _moves_at(self, hosts: set[int], moves: Mapping[int, int]) -> dict[int, int]:
        """The moves from and to these hosts."""
        return {
            rank: xpu
            for rank, xpu in moves.items()
            if self._host_of[xpu] in hosts or self._host_of[self._home[rank]] in hosts
        }

    def _clusters(self, parts: Iterable[Part]) -> list[_Cluster]:
        """Parts that have a host or a switch in common are in one."""
        clusters: list[_Cluster] = []
        for part in parts:
            own = self._cluster_of(part)
            for other in clusters.copy():
                if own.hosts & other.hosts or own.switches & other.switches:
                    clusters.remove(other)
                    own = _Cluster(
                        own.parts | other.parts, own.hosts | other.hosts, own.switches | other.switches
                    )
            clusters.append(own)
        return clusters

    def _cluster_of(self, part: Part) -> _Cluster:
        wiring = self._wiring
        cables = [part.number] if part.kind is PartKind.CABLE else wiring.cables_at(part.number)
        hosts: set[int] = set()
        switches: set[int] = set()
        for ends in map(wiring.ends, cables):
            if nics := list(filter(wiring.is_nic, ends)):
                hosts.update(self._host_of[wiring.xpu_of(nic)] for nic in nics)
            else:
                switches.update(ends)
        return _Cluster(frozenset([part]), hosts, switches)

    def _network_of(self, part: Part) -> NetworkId:
        wiring = self._wiring
        return (
            wiring.network_of_cable(part.number)
            if part.kind is PartKind.CABLE
            else wiring.network_of(part.number)
        )
