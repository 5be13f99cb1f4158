"""The times that the library expects of each algorithm and protocol, as in NCCL's graph/tuning.cc.

Each is a latency plus the size over a rate. They are mostly too short, and only their order matters. Times
are microseconds here, and rates GB/s, as in the tables.
"""

from __future__ import annotations

import math

from fabriclab.model.nccl import NcclAlgorithm, NcclSettings, Protocol
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLREDUCE
from fabriclab.nodes.collectives.nccl.layout import Spread

_BITS_PER_GB = 8e9
_BYTES_PER_US_AT_1_GBPS = 1000
# The shares of the paths' rate that the library expects of each protocol.
_RING_SHARES = {Protocol.LL: 0.5, Protocol.LL128: 0.92, Protocol.SIMPLE: 1}
_TREE_SHARE = 0.92
_TREE_LL_SHARE = 1 / 3.8
_TREE_LL128_SHARE_IN_A_NODE = 7 / 9
_TREE_LL128_SHARE = 15 / 16
# For a tree in which one GPU has all the network links of a path.
_LONE_GPU_SHARE = 0.85
# The table of a tree's dip starts at a size of this many bits.
_FIRST_DIP_BITS = 10
# A ring in Simple has its plateau from this many bytes for each rank and channel.
_PLATEAU_BYTES = 64


def path_count(nccl: NcclSettings, spread: Spread) -> int:
    """What the library's search finds. A running job has two channels on each."""
    if spread.nodes == 1:
        return nccl.ceilings.node_paths
    return spread.rails * math.ceil(nccl.nic_rate / _BITS_PER_GB / nccl.beliefs.fastest_path)


class Estimates:
    """For the calls of one group."""

    def __init__(self, nccl: NcclSettings, spread: Spread) -> None:
        self._beliefs = nccl.beliefs
        self._ceilings = nccl.ceilings
        self._spread = spread
        self._paths = path_count(nccl, spread)
        self._node_rate = nccl.node_rate / _BITS_PER_GB
        self._nic_rate = nccl.nic_rate / _BITS_PER_GB
        # That of all paths together.
        self._rate = self._node_rate
        if spread.nodes > 1:
            through_nics = spread.rails * self._nic_rate
            self._rate = min(self._rate, through_nics) if spread.per_node > 1 else through_nics
        # The place in the lists that have a figure for one node, for two, and for more.
        self._column = min(spread.nodes, 3) - 1

    def time_of(
        self, collective: Collective, size: int, algorithm: NcclAlgorithm, protocol: Protocol
    ) -> float:
        if algorithm is NcclAlgorithm.RING:
            latency = self._ring_latency(collective, size, protocol)
            rate = self._ring_rate(collective, protocol)
        elif algorithm is NcclAlgorithm.TREE:
            latency = self._tree_latency(protocol)
            rate = self._tree_rate(protocol) * self._dip(protocol, size)
        else:
            latency = self._beliefs.nvls_once + 2 * self._spread.tree_height * self._beliefs.nvls_tree_hop
            rate = self._nvls_rate(collective, size)
        return latency + size / (_BYTES_PER_US_AT_1_GBPS * rate)

    def _ring_latency(self, collective: Collective, size: int, protocol: Protocol) -> float:
        beliefs = self._beliefs
        spread = self._spread
        laps = 2 if collective is ALLREDUCE else 1
        inside = beliefs.ring.nvlink_hop.of(protocol)
        if spread.nodes > 1:
            inside = max(inside, beliefs.posting.of(protocol))
        across = (beliefs.ring if spread.per_node > 1 else beliefs.tree).network_hop.of(protocol)
        one_lap = (spread.ranks - spread.nodes) * inside + (spread.nodes - 1) * across
        latency = beliefs.ring.once.of(protocol) + laps * one_lap
        is_large = size >= _PLATEAU_BYTES * spread.ranks * 2 * self._paths
        if collective is ALLREDUCE and protocol is Protocol.SIMPLE and spread.nodes > 1 and is_large:
            return latency * beliefs.simple_plateau
        return latency

    def _ring_rate(self, collective: Collective, protocol: Protocol) -> float:
        rate = self._rate * _RING_SHARES[protocol]
        if protocol is Protocol.LL:
            rate = min(rate, self._ceilings.ll[self._column])
        elif protocol is Protocol.LL128:
            rate = min(rate, self._paths * self._ceilings.ring_ll128)
        return rate / collective.bus_factor(self._spread.ranks)

    def _tree_latency(self, protocol: Protocol) -> float:
        tree = self._beliefs.tree
        inside = (self._spread.per_node - 1) * tree.nvlink_hop.of(protocol)
        across = self._spread.tree_height * tree.network_hop.of(protocol)
        return tree.once.of(protocol) + 2 * (inside + across)

    def _tree_rate(self, protocol: Protocol) -> float:
        ceilings = self._ceilings
        spread = self._spread
        rate = min(_TREE_SHARE * self._rate, self._paths * ceilings.tree[self._column])
        if protocol is Protocol.LL:
            rate = min(rate * _TREE_LL_SHARE, ceilings.ll[self._column])
        elif protocol is Protocol.LL128:
            share = _TREE_LL128_SHARE_IN_A_NODE if spread.nodes == 1 else _TREE_LL128_SHARE
            rate = min(rate * share, self._paths * ceilings.tree_ll128[self._column])
        if spread.per_node == 1:
            rate *= _LONE_GPU_SHARE
        # The data goes up, and then down.
        return rate / 2

    def _dip(self, protocol: Protocol, size: int) -> float:
        shares = self._beliefs.tree_dip.of(protocol)
        place = max(0, size.bit_length() - _FIRST_DIP_BITS)
        return shares[place] if place < len(shares) else 1

    def _nvls_rate(self, collective: Collective, size: int) -> float:
        ceilings = self._ceilings
        spread = self._spread
        heads = spread.rails
        # A GPU's cables carry its operands for every head, and the share of which it is itself the head.
        of_a_path = min(self._node_rate / (heads + 1), ceilings.nvls_path)
        of_a_head = of_a_path * ceilings.nvls_efficiency * (heads - 1) / heads
        if collective is not ALLREDUCE:
            return heads * of_a_head * (heads - 1) / heads
        of_a_head *= 2
        dip = 1.0
        if spread.nodes > 1:
            # Between two nodes a share crosses once each way, and in a larger tree twice.
            outward = self._nic_rate * (2 if spread.nodes == 2 else 1)
            of_a_head = min(of_a_head, outward, ceilings.nvls_tree[self._column])
            if ceilings.does_nvls_tree_dip:
                dip = self._dip(Protocol.SIMPLE, size)
        return dip * heads * of_a_head / ALLREDUCE.bus_factor(spread.ranks)
