"""Many ranks put to one at the same moment, which fills the queue in front of it."""

from __future__ import annotations

from typing import Self

from fabriclab.core.units import format_size
from fabriclab.core.wording import count
from fabriclab.nodes.job_kinds.memory import (
    BYTES_PER_CONNECTION,
    BYTES_PER_MESSAGE,
    COPIES_OF_TENSORS,
    MemoryNeeds,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.workload import PutWorkload


class Incast(PutWorkload, frozen=True):
    root: int
    senders: int

    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        root = given.root()
        size = given.size("256KiB")
        others = max(1, given.ranks - 1)
        return cls(size=size, root=root, senders=given.count("senders", default=others, most=others))

    def describe(self) -> str:
        return f"incast ({format_size(self.size)} from {count(self.senders, 'rank')})"

    def payload_per_rank(self, ranks: int) -> float:
        return self.size * self.senders / ranks

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds(
            tensors=COPIES_OF_TENSORS * self.senders * self.size,
            traffic=self.senders * (2 * BYTES_PER_CONNECTION + BYTES_PER_MESSAGE),
        )

    def destinations(self, ranks: int, seed: int, step: int) -> dict[int, int]:
        return {(self.root + distance) % ranks: self.root for distance in range(1, self.senders + 1)}
