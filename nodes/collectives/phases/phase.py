"""The kinds of phase. A rank starts its part in a phase once it has what the earlier ones bring it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.model.addresses import NetworkId
from fabriclab.numerics.dtypes import Array


class Flows(NamedTuple):
    """Each array has an entry for each flow. An end is an xPU's index or an engine's address."""

    senders: Array
    receivers: Array
    # The bytes of one of its messages, and how many messages it has.
    sizes: Array
    counts: Array

    @property
    def totals(self) -> Array:
        totals: Array = self.sizes * self.counts
        return totals

    def backwards(self) -> Flows:
        return self._replace(senders=self.receivers, receivers=self.senders)

    def subset(self, which: Array) -> Flows:
        return Flows(*(column[which] for column in self))

    def times(self, factor: float) -> Flows:
        return self._replace(counts=self.counts * factor)


def between(
    senders: Array,
    receivers: Array,
    sizes: float | Array,
    counts: float | Array = 1,
    *,
    loops_back: bool = False,
) -> Flows:
    """The arrays are broadcast against each other.

    A rank keeps what is for itself, unless the algorithm `loops_back` and sends that through its NIC too.
    """
    senders, receivers, sizes, counts = np.broadcast_arrays(senders, receivers, sizes, counts)
    exists = (counts > 0) & (loops_back | (senders != receivers))
    return Flows(
        senders[exists], receivers[exists], sizes[exists].astype(float), counts[exists].astype(float)
    )


def joined(parts: Iterable[Flows]) -> Flows:
    return Flows(*map(np.concatenate, zip(*parts, strict=True)))


class Exchange(NamedTuple):
    """Messages that are in flight together."""

    flows: Flows
    # Whether a sender waits until the receiver's NIC has acknowledged all of its message.
    is_awaited: bool = False
    # Messages that an xPU sends by itself, and not for the library, do not pay `host.step_cost`.
    has_step_cost: bool = True
    # In a pipeline whose flows take turns, each has this many times its mean share of a segment in its turn.
    bunching: float = 1
    # By flow, what the library takes before a message leaves. It replaces `host.step_cost`.
    delays: Array | None = None


class Ring(NamedTuple):
    """Every flow has as many messages, and sends each but the first once its sender has got one."""

    flows: Flows


class Chain(NamedTuple):
    """Each rank passes on what it gets. The flows are chain by chain, and in each from its head on."""

    flows: Flows
    hops: int
    # Whether each rank first sends a message of its own, for which it need not wait.
    starts_everywhere: bool = False


class Kernel(NamedTuple):
    """What the library's thread blocks take for each message of a lane."""

    # By flow, until it leaves.
    delays: Array
    # Until they can start the next, and to take one out of its slot.
    turn: float
    copy: float
    # The least time from when it starts to leave until all of it has.
    writing: float


class Rings(NamedTuple):
    """The library's rings. The flows are ring by ring, and each has as many messages in every loop."""

    flows: Flows
    kernel: Kernel
    ranks: int
    loops: int


class Forest(NamedTuple):
    """The library's trees or chains, through which equal slices stream. The three arrays are by flow.

    A *station* is where one rank, on one lane, waits for all the flows that lead there before it sends on.
    """

    flows: Flows
    kernel: Kernel
    # A flow's level is above those of all the flows that it waits for.
    levels: Array
    sources: Array
    targets: Array


class EngineUse(enum.Enum):
    # All members join, and then push their operands, as with SHARP.
    REDUCTION = enum.auto()
    MULTICAST = enum.auto()
    # An engine is asked for a sum, and fetches the operands itself.
    PULL = enum.auto()


class TreeHop(enum.IntEnum):
    """The hops of a reduction or a multicast, in their order."""

    TO_LEAF = 0
    TO_ROOT = 1
    FROM_ROOT = 2
    FROM_LEAF = 3


class PullHop(enum.IntEnum):
    QUESTION = 0
    FETCH = 1
    OPERAND = 2
    ANSWER = 3


class InEngines(NamedTuple):
    """Data that streams through engines. The three arrays have an entry for each flow."""

    flows: Flows
    use: EngineUse
    network: NetworkId
    # The group that it belongs to, and its `TreeHop` or `PullHop`.
    groups: Array
    hops: Array
    # How many times it takes a slot of its receiver. Flows that fill one slot between them share that.
    slots_taken: Array


class Setup(NamedTuple):
    """Software's time on each of these xPUs."""

    xpus: Array
    durations: Array


class Together(NamedTuple):
    """Lists of phases that do not wait for each other."""

    branches: Sequence[Sequence[Phase]]


class Stage(NamedTuple):
    phases: Sequence[Phase]
    # How many segments may be in it at once, if it limits that.
    window: int | None = None


class Pipeline(NamedTuple):
    """Equal segments, which go through the same stages one behind the other."""

    # Gives the stages of one segment on the present fabric, without the engines of the given network.
    stages: Callable[[NetworkId | None], list[Stage]]
    segments: int
    # How many segments a rank has under way at once, if it limits that.
    window: int | None = None


Transfer = Exchange | Ring | Chain | Rings | Forest | InEngines
Phase = Transfer | Setup | Together | Pipeline


def transfers_in(phases: Iterable[Phase]) -> Iterator[Transfer]:
    """All the phases among and inside these that send anything."""
    for phase in phases:
        if isinstance(phase, Together):
            for branch in phase.branches:
                yield from transfers_in(branch)
        elif isinstance(phase, Pipeline):
            for stage in phase.stages(None):
                for each in transfers_in(stage.phases):
                    yield each._replace(flows=each.flows.times(phase.segments))
        elif not isinstance(phase, Setup) and len(phase.flows.sizes):
            yield phase
