"""Follows every chunk through the steps by name, and compares what ends in the outputs with the collective.

Real data can be right by luck: a maximum hides an input that is counted twice, and a fresh buffer is full of
zeros. Names cannot, and they also work where a run has no data, or no job that knows the answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from fabriclab.core.errors import name_ranks
from fabriclab.nodes.collectives.kinds import BROADCAST, GATHER, REDUCE, SCATTER
from fabriclab.nodes.collectives.msccl.memory import Memory
from fabriclab.nodes.collectives.msccl.order import Order
from fabriclab.nodes.collectives.msccl.schedule import OUTPUT, Schedule, Step


class _Inputs(NamedTuple):
    """The same chunk of the inputs of some ranks, reduced."""

    chunk: int
    # Rank r is bit r.
    ranks: int

    def __str__(self) -> str:
        ranks = [rank for rank in range(self.ranks.bit_length()) if self.ranks >> rank & 1]
        return f"input chunk {self.chunk} of {name_ranks(ranks)}"


class _Spoilt(NamedTuple):
    """What no collective wants, with the step that made it."""

    step: Step
    mistake: str


_Value = _Inputs | _Spoilt


class Verdict(NamedTuple):
    # The root for which the file is right, or comes nearest. It is 0 in a collective that has none.
    root: int
    wrong_chunks: int
    # By rank, for those whose output is wrong.
    problems: dict[int, str]


def judge(schedule: Schedule, order: Order, steps: Sequence[Step], memories: Sequence[Memory]) -> Verdict:
    """`steps` are all of them, in an order in which they can run."""
    flow = _Flow(schedule, memories)
    for step in steps:
        flow.run(step, order.send_of.get(step))
    root = flow.likeliest_root()
    has_one_result = schedule.collective in (REDUCE, GATHER)
    wrong = {
        rank: flow.wrong_chunks(rank, root) for rank in ([root] if has_one_result else range(schedule.ranks))
    }
    problems = {rank: flow.problem(rank, chunks[0], root) for rank, chunks in wrong.items() if chunks}
    return Verdict(root, sum(map(len, wrong.values())), problems)


class _Flow:
    def __init__(self, schedule: Schedule, memories: Sequence[Memory]) -> None:
        self._schedule = schedule
        self._memories = memories
        # These two are by rank, and then by chunk of its memory.
        self._values: list[dict[int, _Value]] = [
            {at: _Inputs(chunk, 1 << rank) for chunk, at in enumerate(memory.input)}
            for rank, memory in enumerate(memories)
        ]
        self._writers: list[dict[int, Step]] = [{} for _ in memories]
        self._in_flight: dict[Step, list[_Value]] = {}

    def run(self, step: Step, send: Step | None) -> None:
        memory = self._memories[step.rank]
        values = self._values[step.rank]
        operands = [self._in_flight.pop(send)] if send else []
        for place, chunks in zip(step.reads, memory.read_by(step), strict=False):
            unwritten = _Spoilt(step, f"reads {place.describe(step.count)} before anything is written there")
            operands.append([values.get(at, unwritten) for at in chunks])
        results = [reduce(lambda a, b: _reduced(step, a, b), each) for each in zip(*operands, strict=True)]
        for at, value in zip(memory.written_by(step), results, strict=False):
            values[at] = value
            self._writers[step.rank][at] = step
        if step.type.sends:
            self._in_flight[step] = results

    def likeliest_root(self) -> int:
        """A file has no attribute for it."""
        ranks = range(self._schedule.ranks)
        if self._schedule.collective in (REDUCE, GATHER):
            return min(ranks, key=lambda rank: len(self.wrong_chunks(rank, rank)))
        if self._schedule.collective not in (BROADCAST, SCATTER):
            return 0
        firsts = (self._values[rank].get(self._memories[rank].output[0]) for rank in ranks)
        origins = Counter(each.ranks.bit_length() - 1 for each in firsts if isinstance(each, _Inputs))
        return max(ranks, key=origins.__getitem__)

    def wrong_chunks(self, rank: int, root: int) -> list[int]:
        values = self._values[rank]
        output = enumerate(self._memories[rank].output)
        return [chunk for chunk, at in output if values.get(at) != self._wanted(rank, chunk, root)]

    def _wanted(self, rank: int, chunk: int, root: int) -> _Inputs:
        """What belongs in this chunk of the rank's output."""
        schedule = self._schedule
        everyone = (1 << schedule.ranks) - 1
        part, within = divmod(chunk, schedule.chunks_of_a_part)
        in_own_part = rank * schedule.chunks_of_a_part + within
        match schedule.collective.name:
            case "allreduce" | "reduce":
                return _Inputs(chunk, everyone)
            case "reduce_scatter":
                return _Inputs(in_own_part, everyone)
            case "broadcast":
                return _Inputs(chunk, 1 << root)
            case "scatter":
                return _Inputs(in_own_part, 1 << root)
            case "allgather" | "gather":
                return _Inputs(within, 1 << part)
            case _:
                return _Inputs(in_own_part, 1 << part)

    def problem(self, rank: int, chunk: int, root: int) -> str:
        schedule = self._schedule
        at = self._memories[rank].output[chunk]
        value = self._values[rank].get(at)
        wanted = self._wanted(rank, chunk, root)
        subject = f"chunk {chunk} of the {schedule.chunks_in(OUTPUT)} in rank {rank}'s output"
        if isinstance(value, _Spoilt):
            return schedule.about(value.step, f"{value.mistake}, which spoils {subject}")
        if writer := self._writers[rank].get(at):
            return schedule.about(writer, f"leaves {value} in {subject}, which should have {wanted}")
        return f"{schedule.path}:{schedule.line}: no step writes {subject}, which should have {wanted}"


def _reduced(step: Step, one: _Value, other: _Value) -> _Value:
    if isinstance(one, _Spoilt):
        return one
    if isinstance(other, _Spoilt):
        return other
    if one.chunk != other.chunk:
        return _Spoilt(step, f"reduces input chunk {one.chunk} with input chunk {other.chunk}")
    if twice := one.ranks & other.ranks:
        return _Spoilt(step, f"counts input chunk {one.chunk} of rank {twice.bit_length() - 1} twice")
    return _Inputs(one.chunk, one.ranks | other.ranks)
