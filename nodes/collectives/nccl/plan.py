"""How the library cuts up one call, and what each of its messages costs.

Every rank works this out alone, and so does `--fidelity flow`. A message keeps its lane's thread blocks busy
for the protocol's hop, and then for as long as they need to move its bytes. It leaves after the hop, or if it
leaves the node, once the proxy has posted it too. So a few channels cannot fill a cable, and many can.

The sizes here are NCCL's own, from init.cc and enqueue.cc.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fabriclab.core.units import wire_time
from fabriclab.model.nccl import NcclAlgorithm, NcclSettings, Protocol
from fabriclab.nodes.collectives.nccl.choice import Choice
from fabriclab.nodes.collectives.nccl.layout import Spread
from fabriclab.nodes.collectives.nccl.tuning import path_count
from fabriclab.nodes.services.sendrecv.flags import Line

_KIB = 2**10
# LL has a flag beside every 4 bytes of data, and LL128 one in each line of 128 bytes.
LINES = {Protocol.LL: Line(data=4, flag=4), Protocol.LL128: Line(data=120, flag=8), Protocol.SIMPLE: None}
# The data of one of a connection's eight slots. A ring in Simple moves four at a time.
_SLOT_BYTES = {Protocol.LL: 32 * _KIB, Protocol.LL128: 576_000, Protocol.SIMPLE: 512 * _KIB}
_SIMPLE_SLOTS_IN_A_CHUNK = 4
# A call drops channels until each has this much. A ring in LL wants it for every rank.
_LEAST_OF_A_CHANNEL = {Protocol.LL: 512 * 8, Protocol.LL128: 640 * 8, Protocol.SIMPLE: 512 * 64}
# A tree or chain halves its slices, down to this size, until it has so many for each hop on its way.
_LEAST_SLICE = {Protocol.LL: 8 * _KIB, Protocol.LL128: 32 * _KIB, Protocol.SIMPLE: 32 * _KIB}
_SLICES_FOR_A_HOP = 4
# This is ours, since NCCL's chains keep whole slots. In Simple a thread block would spend longer on the hop
# of a smaller slice than on its bytes, and so leave the cables idle.
_LEAST_SLICE_OF_A_CHAIN = _LEAST_SLICE | {Protocol.SIMPLE: 256 * _KIB}
# NVLS moves a chunk for each of its channels and each head at a time.
_NVLS_CHANNELS = 16
_NVLS_CHUNK = 128 * _KIB
_LEAST_NVLS_CHUNK = 32 * _KIB
# These three are ours. Segments wait in the stages of a node, and in the queues of each hop between nodes.
_SEGMENTS_IN_A_NODE = 8
_SEGMENTS_FOR_A_HOP = 3
_SEGMENTS_IN_LARGE_BURSTS = 64
# Sends and receives use LL up to this much for each channel, and a network peer gets a channel for this rate.
_MOST_LL_SEND = 16 * _KIB
_RATE_OF_A_SEND_CHANNEL = 14 * 8 * 10**9


class Pace(NamedTuple):
    """The costs of one message on one lane, in picoseconds."""

    hop: int
    # Until it leaves, if it is for another node.
    across: int
    # How long the lane's thread blocks need to move its bytes.
    copy: int
    line: Line | None
    # Whether it is of no use until the thread blocks have written all of it.
    arrives_whole: bool

    @property
    def turn(self) -> int:
        """From the start of one message until the next can start."""
        return self.hop + self.copy

    def on_the_wire(self, size: float) -> float:
        return size * self.line.length / self.line.data if self.line else size


class CallPlan(NamedTuple):
    # What the call takes once, beyond its launch.
    start: int
    lanes: int
    # Each lane's share is cut into this many loops of a ring, slices of a tree, or segments of NVLS.
    parts: int
    # The data of one message.
    message: float
    pace: Pace


def _pace(nccl: NcclSettings, protocol: Protocol, size: float, channels: float) -> Pace:
    costs = nccl.costs
    return Pace(
        hop=costs.hop.of(protocol),
        across=costs.hop.of(protocol) + costs.proxy.of(protocol),
        copy=wire_time(math.ceil(size / channels), costs.channel_rate.of(protocol)),
        line=LINES[protocol],
        # With flags among the data, a thread can pass each line on as it comes.
        arrives_whole=protocol is Protocol.SIMPLE,
    )


def _nvls_channels(nccl: NcclSettings) -> int:
    return min(nccl.most_channels, _NVLS_CHANNELS)


def _send_channels(nccl: NcclSettings) -> int:
    return min(nccl.most_channels, 2 * nccl.ceilings.node_paths)


def channels_of(nccl: NcclSettings, spread: Spread, choice: Choice, size: float) -> int:
    if choice.algorithm.uses_engines:
        return _nvls_channels(nccl)
    if choice.algorithm is NcclAlgorithm.PXN:
        return _send_channels(nccl)
    least = _LEAST_OF_A_CHANNEL[choice.protocol]
    if choice == Choice(NcclAlgorithm.RING, Protocol.LL):
        least *= spread.ranks
    return max(1, min(nccl.most_channels, 2 * path_count(nccl, spread), int(size // least)))


def plan_of_rings(nccl: NcclSettings, spread: Spread, choice: Choice, size: float) -> CallPlan:
    """In each loop a lane passes one chunk for each rank round its ring."""
    protocol = choice.protocol
    channels = channels_of(nccl, spread, choice, size)
    lanes = 1 if spread.nodes == 1 else min(channels, spread.rails)
    chunk = _SLOT_BYTES[protocol] * (_SIMPLE_SLOTS_IN_A_CHUNK if protocol is Protocol.SIMPLE else 1)
    loops = max(1, math.ceil(size / (channels * spread.ranks * chunk)))
    message = size / (lanes * loops * spread.ranks)
    pace = _pace(nccl, protocol, message, channels / lanes)
    if protocol is Protocol.LL128:
        # The lanes of a ring share NVLink, on which none may run ahead of its own thread blocks.
        pace = pace._replace(arrives_whole=True)
    if protocol is Protocol.SIMPLE:
        # A chunk leaves in two slices, so one is posted while the other is on the cable.
        pace = pace._replace(across=max(0, pace.across - wire_time(round(message / 2), nccl.nic_rate)))
    return CallPlan(nccl.costs.start.of(protocol), lanes, loops, message, pace)


def plan_of_slices(nccl: NcclSettings, spread: Spread, choice: Choice, size: float) -> CallPlan:
    """For the double tree, and for the chains along which a ring broadcasts and reduces."""
    protocol = choice.protocol
    is_tree = choice.algorithm is NcclAlgorithm.TREE
    channels = channels_of(nccl, spread, choice, size)
    lanes = 1 if spread.nodes == 1 else min(channels, spread.rails * (2 if is_tree else 1))
    hops = spread.per_node - 1 + spread.tree_height if is_tree else spread.ranks - 1
    of_a_channel = size / channels
    slice_bytes = _SLOT_BYTES[protocol]
    least_slice = (_LEAST_SLICE if is_tree else _LEAST_SLICE_OF_A_CHAIN)[protocol]
    while slice_bytes >= 2 * least_slice and of_a_channel < slice_bytes * _SLICES_FOR_A_HOP * hops:
        slice_bytes //= 2
    slices = max(1, math.ceil(of_a_channel / slice_bytes))
    message = size / (lanes * slices)
    # A tree's thread block works upwards and downwards at once, each with half its threads.
    pace = _pace(nccl, protocol, message, channels / lanes / (2 if is_tree else 1))
    return CallPlan(nccl.costs.start.of(protocol), lanes, slices, message, pace)


def tree_of_lane(spread: Spread, lane: int) -> tuple[int, bool]:
    """Its path, and whether it takes the second tree. Lanes fill all rails before they share one."""
    second_round, path = divmod(lane, spread.rails)
    # Where the channels run out before the second round, the two trees still get half the data each.
    return path, (path + second_round) % 2 == 1 and spread.nodes > 1


def _nvls_loop(nccl: NcclSettings, spread: Spread, size: float) -> float:
    """The bytes of one chunk for each channel and head. Chunks shrink until there are two such loops."""
    chunks = _nvls_channels(nccl) * spread.rails
    return min(size, max(chunks * _LEAST_NVLS_CHUNK, min(chunks * _NVLS_CHUNK, size / 2)))


def staging_time(nccl: NcclSettings, spread: Spread, size: float) -> int:
    """How long NVLS takes to copy one loop into its buffers, or out of them."""
    return _pace(nccl, Protocol.SIMPLE, _nvls_loop(nccl, spread, size), _nvls_channels(nccl)).copy


def plan_of_nvls_tree(
    nccl: NcclSettings, spread: Spread, size: float, *, may_merge: bool = False
) -> CallPlan:
    """Its lanes are the two trees of each rail, and a segment has one chunk for each of them.

    The real channels send their chunks side by side, so each arrives only when those of a whole loop have.
    Here the chunks follow each other, and each is late by the time of the others.
    """
    channels = _nvls_channels(nccl)
    lanes = 2 * spread.rails
    segments = max(1, math.ceil(size / (lanes * _NVLS_CHUNK)))
    if may_merge:
        segments = min(segments, _SEGMENTS_IN_LARGE_BURSTS)
    message = size / (lanes * segments)
    others = max(0, _nvls_loop(nccl, spread, size) / lanes - message)
    pace = _pace(nccl, Protocol.SIMPLE, message, channels / 2)
    pace = pace._replace(across=pace.across + wire_time(round(others), nccl.nic_rate))
    return CallPlan(nccl.costs.nvls_start, lanes, segments, message, pace)


def segments_in_flight(nccl: NcclSettings, spread: Spread, plan: CallPlan) -> int:
    """Of the NVLS tree. They are enough to keep the rails busy while one goes up and down the trees."""
    on_a_rail = wire_time(math.ceil(2 * plan.message) or 1, nccl.nic_rate)
    for_a_hop = _SEGMENTS_FOR_A_HOP + math.ceil(plan.pace.across / on_a_rail)
    return _SEGMENTS_IN_A_NODE + 2 * (spread.nodes - 1).bit_length() * for_a_hop


class SendPlan:
    """For a call that is made of sends and receives."""

    def __init__(self, nccl: NcclSettings, spread: Spread) -> None:
        self._nccl = nccl
        self._channels = _send_channels(nccl)
        self._of_a_neighbour = max(1, self._channels // max(1, spread.ranks - 1))
        self._of_a_stranger = math.ceil(nccl.nic_rate / _RATE_OF_A_SEND_CHANNEL)

    def protocol_of(self, size: float, *, leaves_node: bool) -> Protocol:
        if self._nccl.protocol:
            return Protocol.LL if self._nccl.protocol is Protocol.LL else Protocol.SIMPLE
        channels = self._of_a_stranger if leaves_node else self._of_a_neighbour
        return Protocol.LL if size <= channels * _MOST_LL_SEND else Protocol.SIMPLE

    def pace_of(self, size: float, *, leaves_node: bool) -> Pace:
        protocol = self.protocol_of(size, leaves_node=leaves_node)
        # The peers' messages are written side by side, so the cables are slower than the thread blocks.
        return _pace(self._nccl, protocol, size, self._channels)._replace(arrives_whole=False)

    def copy_time(self, size: float) -> int:
        """For the part that a rank keeps."""
        return _pace(self._nccl, Protocol.SIMPLE, size, self._channels).copy

    def last_copy_time(self, received: float, longest: float) -> int:
        """Data is taken out of its slots while more comes, so only the last of them add to the time."""
        if self.protocol_of(longest, leaves_node=False) is Protocol.LL:
            return _pace(self._nccl, Protocol.LL, min(longest, _MOST_LL_SEND), channels=1).copy
        return self.copy_time(min(received, self._channels * _SLOT_BYTES[Protocol.SIMPLE]))
