"""Every rank puts to one other, drawn anew in each step, which shows the collisions of ECMP."""

from __future__ import annotations

import math
from typing import Self

from fabriclab.core.rng import generator
from fabriclab.core.units import format_size
from fabriclab.nodes.job_kinds.memory import (
    BYTES_PER_CONNECTION,
    BYTES_PER_MESSAGE,
    COPIES_OF_TENSORS,
    MemoryNeeds,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.workload import PutWorkload


class Permutation(PutWorkload, frozen=True):
    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        return cls(size=given.size("256KiB"))

    def describe(self) -> str:
        return f"permutation ({format_size(self.size)} a rank)"

    def payload_per_rank(self, ranks: int) -> float:
        return self.size

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        # Each step joins a rank to two others at random, and `peers` is how many different ones it can expect
        # to meet. An endless job is counted for its first step.
        others = max(1, ranks - 1)
        peers = math.ceil(others * -math.expm1(-2 * max(1, self.iters) / others))
        return MemoryNeeds(
            tensors=COPIES_OF_TENSORS * ranks * self.size,
            traffic=ranks * (peers * BYTES_PER_CONNECTION + BYTES_PER_MESSAGE),
        )

    def destinations(self, ranks: int, seed: int, step: int) -> dict[int, int]:
        # The puts make one cycle through all ranks, so that none sends to itself unless it is alone.
        order = generator(seed, "permutation", step).permutation(ranks).tolist()
        return dict(zip(order, order[1:] + order[:1], strict=True))
