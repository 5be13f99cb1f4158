"""Tensor-parallel inference: requests arrive at random, and each layer of each ends in an allreduce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from fabriclab.core.rng import generator
from fabriclab.core.units import format_size, parse_clock_time
from fabriclab.core.wording import count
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
from fabriclab.nodes.services.base.waits import pass_time
from fabriclab.numerics.dtypes import item_size

_MAX_LAYERS = 4096


class Inference(CollectiveWorkload, frozen=True):
    usual_iters: ClassVar[int] = 10

    # The bytes of one layer's allreduce.
    size: int
    dtype: str
    layers: int
    # These three are in picoseconds: a request's computing, the mean time between requests, and the latency
    # above which a request counts as late.
    compute: int
    interval: int
    target: int

    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        dtype = given.dtype("bf16")
        return cls(
            size=given.size("8KiB", dtype),
            dtype=dtype,
            layers=given.count("layers", default=2, most=_MAX_LAYERS),
            compute=given.param("compute", parse_clock_time, "2us"),
            interval=given.param("interval", parse_clock_time, "50us"),
            target=given.param("target", parse_clock_time, "50us"),
        )

    def collectives(self) -> Sequence[Collective]:
        return [ALLREDUCE]

    @property
    def latency_target(self) -> int:
        return self.target

    def describe(self) -> str:
        return f"inference ({count(self.layers, 'layer')} of {format_size(self.size)} {self.dtype})"

    def payload_per_rank(self, ranks: int) -> float:
        return self.size * self.layers

    def max_bytes(self, ranks: int) -> int:
        return self.size

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds(
            tensors=COPIES_OF_TENSORS * ranks * self.size, traffic=self.traffic_memory(ranks, algorithms)
        )

    async def run_steps(self, xpu: Xpu) -> None:
        """All ranks serve each request together. A step starts as its request arrives, and may queue."""
        clock = xpu._services.context.queue
        elements = self.size // item_size(self.dtype)
        arrivals = generator(xpu._seed, "arrivals")
        arrival = clock.now
        for step in self.steps():
            arrival += round(arrivals.exponential(self.interval))
            await pass_time(arrival - clock.now)
            start_step(xpu, at=arrival)
            for layer in range(self.layers):
                data = reduction_data(
                    seed=xpu._seed,
                    step=step * self.layers + layer,
                    ranks=xpu.size,
                    count=elements,
                    dtype=self.dtype,
                    op="sum",
                    is_blank=xpu._is_blank,
                )
                await xpu._services.processor.compute(self.compute // self.layers)
                got = await xpu.allreduce(data.input_of(xpu.rank), "sum", self.algo)
                require_equal(got, data.result(), f"rank {xpu.rank}'s layer {layer} of request {step}")
            xpu.step()

    async def flow_main(self, ranks: AllRanks) -> None:
        async def one_layer() -> None:
            await ranks.compute(self.compute // self.layers)
            await ranks.collective(ALLREDUCE, self.size, self.algo, dtype=self.dtype)

        arrivals = generator(ranks.seed, "arrivals")
        arrival = ranks.now
        for _ in self.steps():
            arrival += round(arrivals.exponential(self.interval))
            await ranks.wait_until(arrival)
            ranks.start_step(at=arrival)
            for _ in range(self.layers):
                await ranks.repeatable("layer", one_layer)
            ranks.step()
