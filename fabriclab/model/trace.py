"""The one form that a trace of any format is read into: for each rank, a graph of operations."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import msgspec


class OpKind(enum.StrEnum):
    # An xPU computes one thing at a time, and so does its host.
    COMPUTE = enum.auto()
    HOST = enum.auto()
    # Time that occupies neither, such as the update that follows a collective.
    DELAY = enum.auto()
    COLLECTIVE = enum.auto()
    SEND = enum.auto()
    RECV = enum.auto()
    # Each rank of a group sends to one neighbour and receives from the other, as a pipeline's stages do.
    SHIFT = enum.auto()
    # The time in which a pipeline fills and drains.
    BUBBLE = enum.auto()


class Op(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: OpKind
    # Where its file has it, such as "node 12 (nccl:all_reduce)".
    place: str
    # The operations that must end first. They stand earlier in the graph.
    after: tuple[int, ...] = ()
    # In picoseconds.
    duration: int = 0
    # The bytes as the file counts them, and those of the whole buffer that is run.
    size: int = 0
    buffer: int = 0
    collective: str = ""
    # Of a collective or a shift: an index into the trace's communicators.
    communicator: int = 0
    # These two are of a send or a receive. No other message of the trace has the same number.
    peer: int = 0
    message: int = 0
    # Of a shift: 1 to send to the group's next rank, or -1 to the one before. The last is next to the first.
    direction: int = 0
    # A bubble lasts this share of the time from the start of the pass to the end of the measured operation.
    share: float = 0
    measured: int = 0


class Communicator(msgspec.Struct, frozen=True):
    """Groups of one size that share no rank. A rank's calls on one communicator take turns, as in NCCL."""

    name: str
    groups: list[list[int]]

    @property
    def size(self) -> int:
        return len(self.groups[0])


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    # The name of its file, or the prefix of its files.
    name: str
    format: str
    ranks: int
    # One graph that all ranks share, or else one for each. Only shared graphs have several groups
    # in a communicator, or shifts, and only those of single ranks have sends and receives.
    graphs: list[list[Op]]
    communicators: list[Communicator]
    # In a few words each, how it differs from its files, such as "sizes times 0.5".
    changes: list[str] = []
    # How the files were read.
    notes: list[str] = []
    # What was not understood, was left out, or had to be guessed.
    warnings: list[str] = []

    @property
    def is_shared(self) -> bool:
        return len(self.graphs) == 1

    def crosses_the_fabric(self, op: Op) -> bool:
        """As in NCCL, a collective of no bytes, or on one rank, returns at once."""
        if op.kind is not OpKind.COLLECTIVE:
            return op.kind in (OpKind.SEND, OpKind.RECV, OpKind.SHIFT)
        has_work = op.buffer > 0 or op.collective == "barrier"
        return has_work and self.communicators[op.communicator].size > 1


def waits_of(graph: Sequence[Op]) -> list[set[int]]:
    """For each operation, all that it waits for. A collective also waits for the last on its communicator."""
    latest_calls: dict[int, int] = {}
    waits = []
    for index, op in enumerate(graph):
        own = set(op.after)
        if op.kind is OpKind.COLLECTIVE:
            if op.communicator in latest_calls:
                own.add(latest_calls[op.communicator])
            latest_calls[op.communicator] = index
        waits.append(own)
    return waits


def followers_of(waits: Sequence[set[int]]) -> list[list[int]]:
    """For each operation, those that wait for it, in their order."""
    followers: list[list[int]] = [[] for _ in waits]
    for index, own in enumerate(waits):
        for earlier in own:
            followers[earlier].append(index)
    return followers
