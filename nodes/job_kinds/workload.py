"""What a workload must provide, and the two forms that most workloads take.

`nodes/workloads/__init__.py` says how to add one.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from fabriclab.model.management import FlowsSoFar
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.data import random_bytes
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import BARRIER
from fabriclab.nodes.job_kinds.base import FlowTime, SteppedProgram, untimed_barrier
from fabriclab.nodes.job_kinds.memory import traffic_bytes
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.blank_array import new_zeros

# All ranks together keep the times of this many puts, so that an endless job does not fill the memory.
_MAX_FLOWS_KEPT = 100_000


class Workload(SteppedProgram, frozen=True):
    """A field that has the name of an option, such as `size`, must hold that option's value.

    Those fields and the job's parameters are what a run folder keeps, and they must make the same job again.
    """

    # The number of steps without `--iters`.
    usual_iters: ClassVar[int] = 1

    @classmethod
    def name(cls) -> str:
        """A workload is called as its file is."""
        return cls.__module__.rpartition(".")[2]

    @classmethod
    @abstractmethod
    def read_figures(cls, given: OptionReader) -> Self:
        """Reads and checks the workload's own fields. Options and parameters that it leaves are refused."""

    @abstractmethod
    def collectives(self) -> Sequence[Collective]:
        """The collectives that `--algo` applies to. The first one gives the bus bandwidth."""

    @classmethod
    def from_options(cls, given: OptionReader) -> Self:
        workload = cls.read_figures(given)
        subject = f"the {cls.name()} workload"
        given.refuse_unread_options(subject, besides=["algo", "iters"])
        given.refuse_unread_params(subject)
        workload = replace(workload, iters=given.iters(cls.usual_iters))
        if not given.has_option("algo"):
            return workload
        if not workload.collectives():
            raise given.error("algo", "this workload makes puts, and no collective; leave it out")
        if file := given.algorithm_file(workload.collectives()):
            return replace(workload, algo=file.path, file=file)
        # The algorithm must have each of the collectives.
        names = [given.built_in_algorithm(collective) for collective in workload.collectives()]
        return replace(workload, algo=names[0])

    def options(self) -> dict[str, Any]:
        return {"workload": self.name(), **super().options()}


class CollectiveWorkload(Workload, frozen=True):
    """A workload whose steps are computing and collectives. Each call must pass `self.algo`.

    It gives its steps twice: in `run_steps` for one rank with data, and in `flow_main` for all with sizes.
    """

    @property
    def may_compute(self) -> bool:
        return True

    @abstractmethod
    def max_bytes(self, ranks: int) -> int:
        """The size of its largest call."""

    @abstractmethod
    async def run_steps(self, xpu: Xpu) -> None:
        """Runs each of `self.steps()`, checks all that it gets, and ends each with `xpu.step()`."""

    async def main(self, xpu: Xpu) -> None:
        await self.prepare_algorithm(xpu, self.max_bytes(xpu.size))
        await self.run_steps(xpu)

    def proof(self) -> str:
        return "every element right"

    def bus_factor(self, ranks: int) -> float:
        return self.collectives()[0].bus_factor(ranks)

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        size = self.max_bytes(ranks)
        return sum(algorithms.flow_count(collective, self.algo, size) for collective in self.collectives())

    def traffic_memory(self, ranks: int, algorithms: AlgorithmFinder, calls_at_once: int = 1) -> int:
        """The `traffic` of its `MemoryNeeds`."""
        collective = self.collectives()[0]
        algo = self.algo or algorithms.built_in(collective, None, self.max_bytes(ranks))
        return traffic_bytes(collective, algo, ranks, calls_at_once)


class PutWorkload(Workload, frozen=True):
    """A traffic pattern: in each step, some ranks each put `size` bytes to one other rank."""

    size: int

    @abstractmethod
    def destinations(self, ranks: int, seed: int, step: int) -> dict[int, int]:
        """The receiver of each sender's put. A rank must get the same number of puts in every step."""

    def collectives(self) -> Sequence[Collective]:
        return ()

    def proof(self) -> str:
        return "every byte right"

    def flow_times(self, returned: Sequence[Any], so_far: Sequence[FlowsSoFar]) -> list[FlowTime]:
        by_step_and_sender = {
            (step, src): FlowTime(src=src, dst=dst, size=self.size, start=start, end=end, delivered=self.size)
            for src, puts in enumerate(returned)
            for step, (dst, start, end) in enumerate(puts or ())
        }
        return [by_step_and_sender[key] for key in sorted(by_step_and_sender)]

    async def main(self, xpu: Xpu) -> list[tuple[int, int, int]]:
        """Returns the receiver of each of this rank's puts, and its start and end in picoseconds."""
        clock = xpu._services.context.queue
        puts_per_step = len(_senders_to(xpu.rank, self.destinations(xpu.size, xpu._seed, 0)))
        # All ranks start in the same instant, so the windows need no handshake.
        memory = new_zeros((puts_per_step, self.size), np.uint8, is_blank=xpu._is_blank)
        window = Window(xpu, "puts", memory)
        landed = Window(xpu, "puts landed", np.zeros(1, np.int64))
        sent = []
        for step in self.steps():
            if step:
                # Nobody may write again until all have checked.
                await untimed_barrier(xpu)
            start_step(xpu)
            destinations = self.destinations(xpu.size, xpu._seed, step)
            if xpu.rank in destinations:
                dst = destinations[xpu.rank]
                start = clock.now
                offset = _senders_to(dst, destinations).index(xpu.rank) * self.size
                data = random_bytes(self.size, xpu._seed, "put", step, xpu.rank, is_blank=xpu._is_blank)
                await window.put(dst, offset, data, signal=(landed, 0, 1))
                if step * xpu.size < _MAX_FLOWS_KEPT:
                    sent.append((dst, start, clock.now))
            await landed.wait_until(0, ">=", puts_per_step * (step + 1))
            for got, src in zip(memory, _senders_to(xpu.rank, destinations), strict=True):
                expected = random_bytes(self.size, xpu._seed, "put", step, src, is_blank=xpu._is_blank)
                require_equal(got, expected, f"the put from rank {src} to {xpu.rank} in step {step}")
            xpu.step()
        return sent

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        return ranks + algorithms.flow_count(BARRIER, None, 0)

    async def flow_main(self, ranks: AllRanks) -> list[list[tuple[int, int, int]]]:
        sent: list[list[tuple[int, int, int]]] = [[] for _ in range(ranks.size)]
        for step in self.steps():
            if step:
                await ranks.repeatable("line up", ranks.untimed_barrier)
            ranks.start_step()
            destinations = self.destinations(ranks.size, ranks.seed, step)
            senders, receivers = np.array(sorted(destinations.items())).T
            starts = ranks.ready[senders]
            puts = partial(ranks.puts, senders, receivers, np.full(len(senders), self.size), starts)
            ends = await ranks.repeatable((senders.tobytes(), receivers.tobytes()), puts)
            assert ends is not None
            if step * ranks.size < _MAX_FLOWS_KEPT:
                for src, start, end in zip(senders.tolist(), starts.tolist(), ends.tolist(), strict=True):
                    sent[src].append((destinations[src], round(start), end))
            ranks.step()
        return sent


def _senders_to(rank: int, destinations: dict[int, int]) -> list[int]:
    return [src for src, dst in destinations.items() if dst == rank]


def start_step(xpu: Xpu, at: int | None = None) -> None:
    """Starts the step's clock, now or at an earlier time in picoseconds, so that preparing it is untimed."""
    xpu._services.steps.start(at)
