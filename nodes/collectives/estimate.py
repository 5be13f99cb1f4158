"""Estimates an algorithm's time from its phases and the paths that their messages take.

A phase lasts for the latency of its longest path, and for as long as its busiest hop needs for all the bytes
that cross it. Traffic spreads evenly over equal paths, and nothing is lost or paused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.model.offload import Tree
from fabriclab.model.path_map import Hop, PathMap
from fabriclab.model.trees import GroupTree
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, BROADCAST, REDUCE, REDUCE_SCATTER
from fabriclab.nodes.collectives.phases.algorithms import description_of
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Chain, Flows, Phase, Transfer, transfers_in
from fabriclab.numerics.dtypes import Array

_PS_PER_BYTE_AT_1_BPS = 8.0 * SECOND

# The algorithms of the xPUs that are estimated. A collective that is not here is chosen for by rule alone,
# which suits those whose algorithms all send the same bytes across a thin link.
_WHOLE_TENSORS = ("ring", "direct", "tree", "halving-doubling", "hierarchical")
_CHUNKS = ("ring", "direct", "halving-doubling", "hierarchical")
CANDIDATES = {
    ALLREDUCE: _WHOLE_TENSORS,
    ALLGATHER: _CHUNKS,
    REDUCE_SCATTER: _CHUNKS,
    BROADCAST: _WHOLE_TENSORS,
    REDUCE: _WHOLE_TENSORS,
}


class _PathCost(NamedTuple):
    """What a message between two NICs costs, in picoseconds."""

    latency: float
    # The time of one byte on the sender's cables, and on the receiver's.
    byte_out: float
    byte_in: float


def _on_cables(phases: Iterable[Phase]) -> list[Transfer]:
    """Without what a rank sends to itself."""
    crossing = (
        phase._replace(flows=phase.flows.subset(phase.flows.senders != phase.flows.receivers))
        for phase in transfers_in(phases)
    )
    return list(transfers_in(crossing))


def _phases(call: Call, collective: Collective, algo: str) -> list[Transfer]:
    """A map of paths is the same both ways, so a collective and its mirror image share an estimate.

    Trees are taken from the reduce, whose phases have one message for each rank, as lockstep needs.
    """
    if collective is REDUCE_SCATTER:
        collective = ALLGATHER
    has_both_ways = collective is ALLREDUCE and algo == "tree"
    if not (has_both_ways or (collective.is_rooted and algo != "ring")):
        return _on_cables(description_of(collective, algo)(call))
    inwards = _on_cables(description_of(REDUCE, algo)(call))
    outwards = [phase._replace(flows=phase.flows.backwards()) for phase in inwards]
    return inwards + outwards if has_both_ways else outwards


def time_in_engines(trees: Sequence[GroupTree], size: int, paths: PathMap, host_latency: int) -> float:
    """Each tree takes an equal share, which crosses each of its hops once each way."""
    loads: dict[tuple[int, int], float] = defaultdict(float)
    latency = max(_load_tree(tree.whole, size / len(trees), loads, paths) for tree in trees)
    busiest = max(load / paths.hops_from(child)[engine].rate for (child, engine), load in loads.items())
    return host_latency + latency + _PS_PER_BYTE_AT_1_BPS * busiest


def _load_tree(tree: Tree, size: float, loads: dict[tuple[int, int], float], paths: PathMap) -> int:
    """Adds `size` to the load of each of its hops, and gives the RTT from its farthest member to its root."""
    rtts = []
    for child in tree.children:
        address = child.engine if isinstance(child, Tree) else child
        loads[address, tree.engine] += size
        below = _load_tree(child, size, loads, paths) if isinstance(child, Tree) else 0
        rtts.append(below + paths.hops_from(address)[tree.engine].figures.rtt_ps)
    return max(rtts) + paths.switches[tree.engine].rtt_ps


class _PathNumbers:
    """Tells which messages take equal paths, so that one of them can stand for all.

    An *island* is a set of switches without trunks, such as those inside a host. It serves only two NICs that
    are both on it, so NICs on equal islands are alike in all else.
    """

    def __init__(self, paths: PathMap, nics: Sequence[int]) -> None:
        self._nic_count = len(paths.place_of)
        island_of = {
            nic: tuple(far for far in paths.hops_from(nic) if paths.trunks.get(far) == {}) for nic in nics
        }
        islands = {island: number for number, island in enumerate(dict.fromkeys(island_of.values()))}
        island_switches = {switch for island in islands for switch in island}
        if sum(map(len, islands)) > len(island_switches):
            # They overlap, so each of their switches has to count as itself.
            island_switches = set()
        kinds: dict[Hashable, int] = {}
        cables: dict[Hop, int] = {}
        # These two are by NIC.
        self._islands = np.zeros(self._nic_count, np.int64)
        self._kinds = np.zeros(self._nic_count, np.int64)
        # By pair of NICs that are cabled to each other. Its last key is above them all, to end every search.
        cable_of = {self._nic_count**2: 0}
        for nic in nics:
            access = []
            for far, hop in paths.hops_from(nic).items():
                if far in paths.switches:
                    access.append((paths.switches[far] if far in island_switches else far, hop))
                else:
                    cable_of[nic * self._nic_count + far] = cables.setdefault(hop, len(cables))
            self._islands[nic] = islands[island_of[nic]]
            self._kinds[nic] = kinds.setdefault(tuple(access), len(kinds))
        self._neighbours, self._cables = np.array(sorted(cable_of.items())).T

    def of(self, flows: Flows) -> Array:
        """Paths over a cable between two NICs have negative numbers."""
        senders = flows.senders
        receivers = flows.receivers
        pairs = senders * self._nic_count + receivers
        found = np.searchsorted(self._neighbours, pairs)
        ends = self._kinds[senders] * self._nic_count + self._kinds[receivers]
        on_one_island = self._islands[senders] == self._islands[receivers]
        by_switches = np.where(on_one_island, ends, ends + self._nic_count**2)
        return np.where(self._neighbours[found] == pairs, -1 - self._cables[found], by_switches)


class Estimator:
    """Estimates for the algorithms of the xPUs, among these NICs."""

    def __init__(self, paths: PathMap, nics: Sequence[int], host_latency: int) -> None:
        """`host_latency` is what the two host links add to each message."""
        self._paths = paths
        self._host_latency = host_latency
        self._path_numbers = _PathNumbers(paths, nics)
        self._costs: dict[int, _PathCost] = {}
        self._nic_count = len(nics)
        self._phase_times: dict[Hashable, float] = {}

    def time_of(self, call: Call, collective: Collective, algo: str) -> float:
        """In picoseconds."""
        return sum(map(self._time_of_phase, _phases(call, collective, algo)))

    def _time_of_phase(self, phase: Transfer) -> float:
        """With one rank in each domain, `hierarchical` has the very phases of `halving-doubling`."""
        if len(phase.flows.sizes) > self._nic_count:
            # It is too large to keep.
            return self._work_out_phase(phase)
        key = (isinstance(phase, Chain), *(column.tobytes() for column in phase.flows))
        if key not in self._phase_times:
            self._phase_times[key] = self._work_out_phase(phase)
        return self._phase_times[key]

    def _work_out_phase(self, phase: Transfer) -> float:
        flows = phase.flows
        repeats = flows.counts[0]
        paths, samples, path_of = np.unique(
            self._path_numbers.of(flows), return_index=True, return_inverse=True
        )
        ends = list(zip(flows.senders[samples].tolist(), flows.receivers[samples].tolist(), strict=True))
        for path, (sender, receiver) in zip(paths.tolist(), ends, strict=True):
            if path not in self._costs:
                self._costs[path] = _path_cost(self._paths, sender, receiver)
        latency, byte_out, byte_in = np.array([self._costs[path] for path in paths.tolist()])[path_of].T
        busiest = max(
            _busiest_nic(flows.senders, flows.sizes * byte_out),
            _busiest_nic(flows.receivers, flows.sizes * byte_in),
            self._busiest_trunk(ends, np.bincount(path_of, flows.sizes).tolist()) if flows.sizes.any() else 0,
        )
        latency = latency + self._host_latency
        message_times = latency + flows.sizes * np.maximum(byte_out, byte_in)
        if isinstance(phase, Chain):
            return float(message_times.sum() + repeats * busiest)
        # A ring's steps overlap, so a chunk that goes round meets the slowest path only once in each lap.
        return float(max(repeats * message_times.mean(), latency.max() + repeats * busiest))

    def _busiest_trunk(self, ends: list[tuple[int, int]], sizes: list[float]) -> float:
        """The time that the most loaded cable between two switches needs for its bytes."""
        paths = self._paths
        # The bytes that enter the fabric at one switch and leave it at another, by those two switches.
        demands: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (sender, receiver), size in zip(ends, sizes, strict=True):
            crossings = [] if receiver in paths.hops_from(sender) else paths.crossings(sender, receiver)
            for first, last in crossings:
                demands[first][last] += size / len(crossings)
        loads: dict[tuple[int, int], float] = defaultdict(float)
        for first, demand in demands.items():
            reached = paths.reached_from(first)
            # From the farthest switches inwards, each passes its bytes to those that are one cable nearer.
            for cables in range(max(reached[last].cables for last in demand), 0, -1):
                for far in [each for each in demand if reached[each].cables == cables]:
                    nearer = paths.nearer_to(first, far)
                    share = demand.pop(far) / len(nearer)
                    for near in nearer:
                        demand[near] += share
                        loads[near, far] += share
        times = (size / paths.trunks[near][far].rate for (near, far), size in loads.items())
        return _PS_PER_BYTE_AT_1_BPS * max(times, default=0)


def _path_cost(paths: PathMap, sender: int, receiver: int) -> _PathCost:
    latency = paths.between(sender, receiver).rtt_ps / 2
    return _PathCost(latency, _byte_time(paths, sender, receiver), _byte_time(paths, receiver, sender))


def _byte_time(paths: PathMap, own: int, peer: int) -> float:
    """The time of one byte on those of a NIC's cables that lead to the peer."""
    hops = paths.hops_from(own)
    neighbours = {peer} if peer in hops else {each.first_switch for each in paths.crossings(own, peer)}
    return _PS_PER_BYTE_AT_1_BPS / max(1, sum(hops[each].rate for each in neighbours))


def _busiest_nic(addresses: Array, times: Array) -> float:
    return float(np.bincount(addresses, times).max())
