"""A training step of a large language model, from its shape and its parallelism. See `nodes/llm/`."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from msgspec.structs import replace

from fabriclab.core.parsing import option
from fabriclab.core.units import DAY, format_size, parse_tflops
from fabriclab.model.job_options import is_python_file
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.collectives.choice import IN_SWITCH, normal_spelling
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLREDUCE, ALLTOALL
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.job_kinds.base import untimed_barrier
from fabriclab.nodes.job_kinds.memory import COPIES_OF_TENSORS, MemoryNeeds, traffic_bytes
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.workload import Workload, start_step
from fabriclab.nodes.llm.flows import RanksAsFlows
from fabriclab.nodes.llm.footprint import Footprint, footprint_of
from fabriclab.nodes.llm.frames import RankInFrames
from fabriclab.nodes.llm.layout import MAX_ZERO, Layout, Peers, Recompute, read_choices
from fabriclab.nodes.llm.misfits import even_layout
from fabriclab.nodes.llm.model import Model, parse_model
from fabriclab.nodes.llm.operations import PassTimes
from fabriclab.nodes.llm.schedule import Schedule, schedule_for
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.dtypes import item_size

_IN_ENGINES = (IN_SWITCH, *(name for name, choice in CHOICES.items() if choice.algorithm.uses_engines))
_DTYPES = ("bf16", "fp16", "fp32")
# For a topology that does not say what its xPUs are. It is that of the bundled H100s.
_USUAL_TFLOPS = 500
# Moving and checking this much takes about ten minutes.
_MOST_BYTES_AT_FULL = 2**34
# No run may be longer.
_MOST_DAYS = 10
# Ranks keep the times of the passes of this many steps, which are the last.
_STEPS_KEPT = 16
# No collective has more flows for each rank than an exchange with this many peers, unless it is an alltoall.
_MOST_PEERS = 64


class Llm(Workload, frozen=True):
    dtype: str
    model: Model
    layout: Layout
    tflops: float
    # That of one xPU, if the topology gives it.
    xpu_memory: int | None

    @property
    def may_compute(self) -> bool:
        return True

    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        dtype = given.dtype("bf16")
        if dtype not in _DTYPES:
            raise given.error(
                "dtype", f"is that of weights, gradients and activations; use {', '.join(_DTYPES)}"
            )
        algo = given.option("algo", lambda value: value, None)
        if is_python_file(algo) or given.msccl or normal_spelling(algo) in _IN_ENGINES:
            raise given.error(
                "algo",
                "the llm workload calls many groups, and cannot force the engines or a file on them all; "
                "leave it out, or name another algorithm",
            )
        model = given.param("model", parse_model, "tiny")
        choices = read_choices(given)
        tflops = given.param("tflops", parse_tflops, given.xpu.tflops or _USUAL_TFLOPS)
        # A misspelt parameter explains a layout that does not divide, so it is named first.
        given.refuse_unread_params("the llm workload")
        with option(given.spell("params")):
            layout = even_layout(choices, model, given.ranks)
        job = cls(dtype=dtype, model=model, layout=layout, tflops=tflops, xpu_memory=given.xpu.memory)
        days = max(job.schedule.computing_by_stage) / DAY
        if days > _MOST_DAYS:
            raise given.error(
                "params",
                f"a step would compute for {days:,.0f} days, and may for {_MOST_DAYS}; "
                "raise tflops, or lower global_batch or seq",
            )
        return job

    @property
    def schedule(self) -> Schedule:
        return schedule_for(self.model, self.layout, self.tflops)

    def ranks_used(self, ranks: int) -> int:
        return self.layout.ranks

    def collectives(self) -> Sequence[Collective]:
        return list(dict.fromkeys(start.collective for start in self.schedule.calls)) or [ALLREDUCE]

    def describe(self) -> str:
        layout = self.layout
        ways = [
            f"{key} {getattr(layout, key)}"
            for key in ("tp", "cp", "ep", "pp", "vp")
            if getattr(layout, key) > 1
        ]
        zero = [f"ZeRO {layout.zero}"] if layout.zero else []
        return f"llm ({', '.join([self.model.name, *ways, f'dp {layout.dp}', *zero])})"

    def proof(self) -> str:
        if self.layout.ranks == 1:
            return "one rank sends nothing, so nothing was checked"
        return "every element right"

    def bytes_sent(self) -> list[float]:
        """By `Parallelism`, for the mean rank in one step."""
        return [elements * item_size(self.dtype) for elements in self.schedule.elements_sent()]

    def payload_per_rank(self, ranks: int) -> float:
        return sum(self.bytes_sent())

    @property
    def most_bytes_at_full(self) -> int:
        return _MOST_BYTES_AT_FULL

    @property
    def footprint(self) -> Footprint:
        return footprint_of(self.schedule, item_size(self.dtype))

    def warnings(self) -> list[str]:
        needed = self.footprint
        if self.xpu_memory is None or needed.total <= self.xpu_memory:
            return []
        return [
            f"{self.model.name} cannot fit in memory: an xPU has {format_size(self.xpu_memory)}, and needs "
            f"{needed.states / 2**30:,.1f} GiB for weights, gradients and optimiser and "
            f"{needed.activations / 2**30:,.1f} GiB for activations; {self._way_to_fit(self.xpu_memory)}"
        ]

    def _way_to_fit(self, memory: int) -> str:
        """The least recomputing, and then the least sharding, with which it would fit."""
        layout = self.layout
        for recompute in dict.fromkeys([layout.recompute, Recompute.FULL]):
            for zero in range(layout.zero, MAX_ZERO + 1):
                schedule = Schedule(self.model, replace(layout, recompute=recompute, zero=zero), self.tflops)
                if footprint_of(schedule, item_size(self.dtype)).total <= memory:
                    changes = [f"zero={zero}"] if zero != layout.zero else []
                    changes += [f"recompute={recompute}"] if recompute != layout.recompute else []
                    return f"use {' and '.join(changes)}, or raise tp or pp"
        return "zero=3 and recompute=full are not enough, so use more xPUs, or a lower micro_batch or seq"

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        """Each stream of each rank has one call under way."""
        layout = self.layout
        largest: dict[Peers, int] = {}
        traffic: dict[Peers, int] = {}
        for start in self.schedule.calls:
            size = layout.size_of(start.peers)
            largest[start.peers] = max(start.elements, largest.get(start.peers, 0))
            traffic[start.peers] = ranks // size * traffic_bytes(start.collective, self.algo, size)
        elements = sum(largest.values()) + (2 * self.schedule.send_elements if layout.pp > 1 else 0)
        tensors = COPIES_OF_TENSORS * ranks * elements * item_size(self.dtype)
        return MemoryNeeds(tensors=tensors, traffic=sum(traffic.values()))

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        """Those that can be under way at once."""
        peers_of: dict[Peers, int] = {}
        for start in self.schedule.calls:
            size = self.layout.size_of(start.peers)
            has_all_pairs = start.collective is ALLTOALL or self.algo == "direct"
            peers_of[start.peers] = size if has_all_pairs else min(size, _MOST_PEERS)
        return ranks * (1 + sum(peers_of.values()))

    async def main(self, xpu: Xpu) -> list[list[PassTimes]]:
        """Returns the times of its passes in the last steps."""
        rank = RankInFrames(xpu, self.schedule, dtype=self.dtype, algo=self.algo)
        kept: deque[list[PassTimes]] = deque(maxlen=_STEPS_KEPT)
        for step in self.steps():
            if step:
                await untimed_barrier(xpu)
            start_step(xpu)
            kept.append(await rank.run_step(step))
            xpu.step()
        return list(kept)

    async def flow_main(self, ranks: AllRanks) -> Sequence[Any]:
        """The first rank of each stage returns the stage's times."""
        stages = RanksAsFlows(ranks, self.schedule, dtype=self.dtype, algo=self.algo)
        kept: deque[list[list[PassTimes]]] = deque(maxlen=_STEPS_KEPT)
        for step in self.steps():
            if step:
                await ranks.repeatable("line up", ranks.untimed_barrier)
            ranks.start_step(ranks.now)
            kept.append(await stages.run_step())
            ranks.step()
        returned: list[Any] = [None] * ranks.size
        returned[:: self.layout.stage_ranks] = map(list, zip(*kept, strict=True))
        return returned
