"""Data-parallel training: the allreduce of each bucket of gradients overlaps the backward pass."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from fabriclab.core.units import format_size, parse_clock_time
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.data import reduction_data
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLREDUCE
from fabriclab.nodes.job_kinds.memory import (
    COPIES_OF_TENSORS,
    MemoryNeeds,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.workload import CollectiveWorkload, start_step
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.dtypes import Array, item_size

_MAX_BUCKETS = 4096


class Training(CollectiveWorkload, frozen=True):
    usual_iters: ClassVar[int] = 3

    # The bytes of all gradients.
    size: int
    dtype: str
    buckets: int
    # The picoseconds of computing in a step.
    compute: int

    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        dtype = given.dtype("fp32")
        size = given.size("256KiB", dtype)
        elements = size // item_size(dtype)
        return cls(
            size=size,
            dtype=dtype,
            buckets=given.count("buckets", default=min(2, elements), most=min(elements, _MAX_BUCKETS)),
            compute=given.param("compute", parse_clock_time, "12us"),
        )

    def collectives(self) -> Sequence[Collective]:
        return [ALLREDUCE]

    def describe(self) -> str:
        return f"training ({format_size(self.size)} of {self.dtype} gradients)"

    def payload_per_rank(self, ranks: int) -> float:
        return self.size

    def max_bytes(self, ranks: int) -> int:
        elements = self.size // item_size(self.dtype)
        return math.ceil(elements / self.buckets) * item_size(self.dtype)

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds(
            tensors=COPIES_OF_TENSORS * ranks * self.size,
            traffic=self.traffic_memory(ranks, algorithms, calls_at_once=self.buckets),
        )

    async def run_steps(self, xpu: Xpu) -> None:
        """The backward pass takes two thirds of the computing, and sends each bucket once it is ready."""
        forward = self.compute // 3
        backward = self.compute - forward
        elements = self.size // item_size(self.dtype)
        for step in self.steps():
            data = reduction_data(
                seed=xpu._seed,
                step=step,
                ranks=xpu.size,
                count=elements,
                dtype=self.dtype,
                op="sum",
                is_blank=xpu._is_blank,
            )
            start_step(xpu)
            await xpu._services.processor.compute(forward)
            sums: list[asyncio.Future[Array]] = []
            for bucket in np.array_split(data.input_of(xpu.rank), self.buckets):
                await xpu._services.processor.compute(backward // self.buckets)
                if sums and self.runs_user_code:
                    # The calls of a user's algorithm share one state, so they must not overlap.
                    await sums[-1]
                sums.append(asyncio.ensure_future(xpu.allreduce(bucket, "sum", self.algo)))
            got = await asyncio.gather(*sums)
            require_equal(got, data.result(), f"rank {xpu.rank}'s gradient in step {step}", np.concatenate)
            xpu.step()

    async def flow_main(self, ranks: AllRanks) -> None:
        forward = self.compute // 3
        backward = self.compute - forward
        element_bytes = item_size(self.dtype)
        least, longer_buckets = divmod(self.size // element_bytes, self.buckets)

        async def one_step() -> None:
            await ranks.compute(forward)
            sums = []
            for bucket in range(self.buckets):
                await ranks.compute(backward // self.buckets)
                elements = least + 1 if bucket < longer_buckets else least
                sums.append(
                    ranks.start_collective(ALLREDUCE, elements * element_bytes, self.algo, dtype=self.dtype)
                )
            await ranks.wait_for(sums)

        for _ in self.steps():
            ranks.start_step()
            await ranks.repeatable("step", one_step)
            ranks.step()
