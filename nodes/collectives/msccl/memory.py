"""Where a rank's input, output and scratch buffers lie, in one row of chunks."""

from __future__ import annotations

from fabriclab.nodes.collectives.msccl.schedule import INPUT, OUTPUT, SCRATCH, Place, Schedule, Step


class Memory:
    def __init__(self, schedule: Schedule, rank: int, *, is_in_place: bool) -> None:
        inputs = schedule.chunks_in(INPUT)
        outputs = schedule.chunks_in(OUTPUT)
        if is_in_place:
            # As in NCCL, the smaller buffer is this rank's part of the larger.
            own_part = rank * schedule.chunks_of_a_part
            self._starts = {
                INPUT: own_part if inputs < outputs else 0,
                OUTPUT: own_part if outputs < inputs else 0,
                SCRATCH: schedule.chunks,
            }
        else:
            self._starts = {INPUT: 0, OUTPUT: inputs, SCRATCH: inputs + outputs}
        self.input = self.chunks_at(Place(INPUT, 0), inputs)
        self.output = self.chunks_at(Place(OUTPUT, 0), outputs)
        ends = [
            self.chunks_at(place, step.count).stop
            for block in schedule.blocks[rank]
            for step in block.steps
            for place in (step.source, step.destination)
            if place
        ]
        # Scratch that no step touches takes no room.
        self.length = max([self._starts[SCRATCH], *ends])

    def chunks_at(self, place: Place, count: int) -> range:
        start = self._starts[place.buffer] + place.offset
        return range(start, start + count)

    def written_by(self, step: Step) -> range:
        if step.destination is None or self._copies_onto_itself(step):
            return range(0)
        return self.chunks_at(step.destination, step.count)

    def read_by(self, step: Step) -> list[range]:
        if self._copies_onto_itself(step):
            return []
        return [self.chunks_at(place, step.count) for place in step.reads]

    def _copies_onto_itself(self, step: Step) -> bool:
        """In a call in place, the copy of a rank's input to its output changes nothing."""
        if step.type.name != "cpy" or step.source is None or step.destination is None:
            return False
        return self.chunks_at(step.source, 1) == self.chunks_at(step.destination, 1)


def memories_of(schedule: Schedule, *, is_in_place: bool) -> list[Memory]:
    memories = [Memory(schedule, rank, is_in_place=is_in_place) for rank in range(schedule.ranks)]
    for step in schedule.all_steps():
        memory = memories[step.rank]
        written = memory.written_by(step)
        for read in memory.read_by(step):
            # A thread block's threads would overwrite what others of them have yet to read.
            if written and 0 < abs(read.start - written.start) < step.count:
                raise schedule.error(step, "has a source and a destination that overlap in part; split it")
    return memories
