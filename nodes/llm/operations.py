"""What a rank does in a step.

It computes, and it starts calls on streams, as a framework does on a GPU. Each kind of parallelism has a
stream, which runs its calls one after the other. A call overlaps the computing until the rank waits for it.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.llm.layout import Peers


class Parallelism(enum.IntEnum):
    TP = 0
    PP = 1
    DP = 2
    CP = 3
    EP = 4

    @property
    def key(self) -> str:
        """Its name in parameters and results."""
        return self.name.lower()


class Compute(NamedTuple):
    duration: int


class Start(NamedTuple):
    """Puts a collective call on a stream."""

    stream: Parallelism
    peers: Peers
    collective: Collective
    # Those of the whole buffer.
    elements: int


class Wait(NamedTuple):
    """Waits for the calls on a stream, except for the latest few."""

    stream: Parallelism
    leaving: int = 0


Operation = Compute | Start | Wait


class Turn(NamedTuple):
    """One microbatch's way through one chunk of layers, in one direction."""

    is_backward: bool
    chunk: int
    microbatch: int


class Pass(NamedTuple):
    """It starts once the pass before it has ended, and its input has come. It then sends its output."""

    # None for the work before a stage's first turn and after its last.
    turn: Turn | None
    operations: tuple[Operation, ...]
    # The sum of its computing.
    computing: int
    # The turns on other stages that it gets its input from, and sends its output to.
    source: Turn | None = None
    target: Turn | None = None


class PassTimes(NamedTuple):
    """How a pass went."""

    start: int
    end: int
    # By `Parallelism`: how long the rank waited for that stream in the course of it.
    waits: list[int]
