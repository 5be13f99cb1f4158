"""Finds the steps that touch the same chunk, one of them writing, with no chain of waits between them.

Each step gets a vector clock, which counts the steps of every thread block that must have ended before it
does. A chain may lead through other ranks. Only steps of one rank can race, so the clocks are worked out for
a few ranks' thread blocks at a time, which bounds the memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.model.races import Race, RacingAccess
from fabriclab.nodes.collectives.msccl.memory import Memory
from fabriclab.nodes.collectives.msccl.order import Order
from fabriclab.nodes.collectives.msccl.schedule import Place, Schedule, Step

_CLOCK_ENTRIES_AT_ONCE = 2**25
MAX_RACES = 100


class Access(NamedTuple):
    step: Step
    writes: bool
    # The chunks that both steps touch, as this one names them.
    chunks: str

    @property
    def action(self) -> str:
        return f"{'writes' if self.writes else 'reads'} {self.chunks}"

    def as_record(self, schedule: Schedule, rank: int) -> RacingAccess:
        step = self.step
        verb = "write" if self.writes else "read"
        return RacingAccess(
            rank=rank,
            access=f"{verb} by thread block {step.block}, step {step.number} ({step.type.name})",
            file=schedule.path,
            line=step.line,
            elements=self.chunks,
        )


class StepRace(NamedTuple):
    # The one that ought to come first.
    first: Access
    second: Access

    @property
    def cure(self) -> str:
        awaited = self.first.step
        waiting = self.second.step
        where = "in a nop before" if waiting.dependency else "on"
        cure = f'write depid="{awaited.block}" deps="{awaited.number}" {where} line {waiting.line}'
        return cure if awaited.is_announced else f'{cure}, and hasdep="1" on line {awaited.line}'

    def as_record(self, schedule: Schedule, rank: int) -> Race:
        """`rank` is that in the job, of which the file may serve only a group."""
        blocks = f"thread blocks {self.first.step.block} and {self.second.step.block}"
        return Race(
            first=self.first.as_record(schedule, rank),
            second=self.second.as_record(schedule, rank),
            memory=f"rank {rank}'s buffers",
            elements=self.first.chunks,
            why=f"{blocks} run side by side, and no chain of dependencies and messages joins these steps",
            cure=self.cure,
        )

    def describe(self, schedule: Schedule) -> str:
        first, second = self
        other = f"{first.step.name} on line {first.step.line}, which {first.action}"
        return schedule.about(second.step, f"{second.action}, and does not wait for {other}; {self.cure}")


def find_races(
    schedule: Schedule, order: Order, steps: Sequence[Step], memories: Sequence[Memory]
) -> list[StepRace]:
    """`steps` are all of them, in an order in which they can run. It decides which of a pair is the first."""
    row_of = {step: row for row, step in enumerate(steps)}
    races: list[StepRace] = []
    # The cure of each race is taken as done, so one missing dependency is one race.
    cures: dict[Step, list[Step]] = {}
    for ranks in _batches(schedule, _CLOCK_ENTRIES_AT_ONCE // max(1, len(steps))):
        blocks = [(rank, block.number) for rank in ranks for block in schedule.blocks[rank]]
        column_of = {block: column for column, block in enumerate(blocks)}
        clocks = np.zeros((len(steps), len(blocks)), np.int16)
        histories = {rank: _History(memories[rank]) for rank in ranks}
        for clock, step in zip(clocks, steps, strict=True):
            for awaited in (*order.waits[step], *cures.get(step, ())):
                np.maximum(clock, clocks[row_of[awaited]], out=clock)
            if step.rank not in ranks:
                continue
            clock[column_of[step.rank, step.block]] = step.number + 1
            # The latest comes first, since to wait for it may be to wait for the others.
            for other in sorted(histories[step.rank].add(step), key=row_of.__getitem__, reverse=True):
                if clock[column_of[other.rank, other.block]] > other.number:
                    continue
                races.append(_race(other, step, memories[step.rank]))
                if len(races) == MAX_RACES:
                    return races
                cures.setdefault(step, []).append(other)
                np.maximum(clock, clocks[row_of[other]], out=clock)
    return races


def _batches(schedule: Schedule, most_blocks: int) -> Iterator[range]:
    size = max(1, most_blocks // max(1, *map(len, schedule.blocks)))
    return (range(start, min(start + size, schedule.ranks)) for start in range(0, schedule.ranks, size))


class _History:
    """For each chunk of one rank, its last write and the reads since then."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._writers: dict[int, Step] = {}
        self._readers: dict[int, list[Step]] = defaultdict(list)

    def add(self, step: Step) -> set[Step]:
        """Gives the earlier steps that must be ordered before this one."""
        earlier: list[Step | None] = []
        for chunk in itertools.chain(*self._memory.read_by(step)):
            earlier.append(self._writers.get(chunk))
            self._readers[chunk].append(step)
        for chunk in self._memory.written_by(step):
            earlier += [self._writers.get(chunk), *self._readers.pop(chunk, ())]
            self._writers[chunk] = step
        return {each for each in earlier if each and each.block != step.block}


def _race(first: Step, second: Step, memory: Memory) -> StepRace:
    for one, one_writes in _places_of(first):
        for other, other_writes in _places_of(second):
            ones = memory.chunks_at(one, first.count)
            others = memory.chunks_at(other, second.count)
            shared = range(max(ones.start, others.start), min(ones.stop, others.stop))
            if shared and (one_writes or other_writes):
                return StepRace(
                    Access(first, one_writes, _named(shared, one, ones)),
                    Access(second, other_writes, _named(shared, other, others)),
                )
    raise AssertionError("steps conflict only where they share a chunk")


def _places_of(step: Step) -> list[tuple[Place, bool]]:
    """Each comes with whether the step writes there."""
    return [(place, writes) for place, writes in ((step.destination, True), (step.source, False)) if place]


def _named(shared: range, place: Place, chunks: range) -> str:
    """`chunks` are where `place` lies in memory."""
    return Place(place.buffer, place.offset + shared.start - chunks.start).describe(len(shared))
