"""What an MSCCL file says: each rank has thread blocks, and each of those has a list of steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.model.nccl import Protocol
from fabriclab.nodes.collectives.collective import Collective

INPUT = "i"
OUTPUT = "o"
SCRATCH = "s"
BUFFER_NAMES = {INPUT: "input", OUTPUT: "output", SCRATCH: "scratch"}


class StepType(NamedTuple):
    """A step reduces all that it receives and reads. It then writes the result, sends it, or does both."""

    name: str
    receives: bool = False
    reads_source: bool = False
    reads_destination: bool = False
    writes: bool = False
    sends: bool = False


NOP = StepType("nop")
STEP_TYPES = {
    each.name: each
    for each in (
        StepType("s", reads_source=True, sends=True),
        StepType("r", receives=True, writes=True),
        StepType("rcs", receives=True, writes=True, sends=True),
        StepType("rrs", receives=True, reads_source=True, sends=True),
        StepType("rrc", receives=True, reads_source=True, writes=True),
        StepType("rrcs", receives=True, reads_source=True, writes=True, sends=True),
        StepType("cpy", reads_source=True, writes=True),
        StepType("re", reads_source=True, reads_destination=True, writes=True),
        NOP,
    )
}


class Place(NamedTuple):
    buffer: str
    # In chunks.
    offset: int

    def describe(self, count: int) -> str:
        """'input chunk 2', or 'scratch chunks 0-3'."""
        chunks = f"chunk {self.offset}" if count == 1 else f"chunks {self.offset}-{self.offset + count - 1}"
        return f"{BUFFER_NAMES[self.buffer]} {chunks}"


@dataclass(eq=False, slots=True, kw_only=True)
class Step:
    rank: int
    block: int
    number: int
    line: int
    type: StepType
    # Each is None if the step does not use it.
    source: Place | None
    destination: Place | None
    count: int
    # The thread block and the step of the same rank that it waits for: `depid` and `deps`.
    dependency: tuple[int, int] | None
    # Whether its thread block tells the others that it has ended: `hasdep`.
    is_announced: bool

    @property
    def name(self) -> str:
        return f"rank {self.rank}, thread block {self.block}, step {self.number} ({self.type.name})"

    @property
    def reads(self) -> list[Place]:
        places = [self.source, self.destination if self.type.reads_destination else None]
        return [place for place in places if place]


@dataclass(eq=False, kw_only=True)
class ThreadBlock:
    rank: int
    number: int
    line: int
    sends_to: int | None
    receives_from: int | None
    channel: int
    steps: list[Step] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Schedule:
    path: str
    # That of the element `algo`.
    line: int
    collective: Collective
    ranks: int
    protocol: Protocol
    # The whole buffer is cut into this many.
    chunks: int
    # The calls that it is for: False for those out of place, and True for those in place.
    placings: tuple[bool, ...]
    # The sizes for which MSCCL would choose it.
    min_bytes: int
    max_bytes: int | None
    # By rank and number.
    blocks: list[list[ThreadBlock]] = field(default_factory=list)

    @property
    def chunks_of_a_part(self) -> int:
        """A part is one rank's share of the buffer, or all of it in a collective that has no shares."""
        return self.chunks // self.ranks if self.collective.is_chunked else self.chunks

    def chunks_in(self, buffer: str) -> int:
        """Of the input or the output."""
        is_one_part = ("allgather", "gather") if buffer == INPUT else ("reduce_scatter", "scatter")
        return self.chunks_of_a_part if self.collective.name in is_one_part else self.chunks

    def all_blocks(self) -> Iterator[ThreadBlock]:
        return (block for blocks in self.blocks for block in blocks)

    def all_steps(self) -> Iterator[Step]:
        return (step for block in self.all_blocks() for step in block.steps)

    def about(self, step: Step, problem: str) -> str:
        return f"{self.path}:{step.line}: {step.name} {problem}"

    def error(self, step: Step, problem: str) -> ConfigError:
        return ConfigError(self.about(step, problem))
