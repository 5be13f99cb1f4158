"""What every kind of job must provide."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JOB_OPTIONS, is_msccl_file
from fabriclab.model.management import FlowsSoFar
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.collectives.msccl.checked import MscclFile, checked_file
from fabriclab.nodes.job_kinds.memory import MemoryNeeds
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder
from fabriclab.nodes.program.algorithms import UserAlgorithm
from fabriclab.nodes.program.msccl_algorithm import MscclAlgorithm
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.xpu import Xpu

Main = Callable[[Xpu], Coroutine[Any, Any, Any]]


class FlowTime(NamedTuple):
    """A put between two ranks, as the result lists it. Times are in picoseconds."""

    src: int
    dst: int
    size: int
    start: int
    # None if the job was stopped first.
    end: int | None
    # The bytes that have landed at its receiver.
    delivered: int


class Program(msgspec.Struct, frozen=True, tag=True):
    """What every rank of a job runs. Its fields are all that is sent to a worker or a cluster."""

    @abstractmethod
    def load_main(self, modules: Modules) -> Main:
        """One rank's `main`. A user's code is loaded into `modules`, so that ranks share none of it."""

    @property
    @abstractmethod
    def runs_user_code(self) -> bool:
        """A cluster runs such a job only for the admin key."""

    @abstractmethod
    def describe(self) -> str:
        """The job in a few words, such as "ring allreduce (sum) of 1 MiB fp32"."""

    @abstractmethod
    def proof(self) -> str:
        """What a run that succeeds has shown, such as "every element right"."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The options that make this job again, with its parameters. A file's contents stand for its path.

        A run folder keeps these, and a cluster makes a built-in job anew from them.
        """

    @abstractmethod
    def payload_per_rank(self, ranks: int) -> float | None:
        """The bytes that a rank hands over in one step, on average. None if only the program knows."""

    @abstractmethod
    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        """An estimate for all ranks together, by which a run that cannot fit is refused."""

    # The rest have an answer that suits most kinds.

    async def flow_main(self, ranks: AllRanks) -> Sequence[Any] | None:
        """The job at `--fidelity flow`, for all ranks at once. Gives what each returns, if anything."""
        raise NotImplementedError

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        """About how many flows a step of `flow_main` has. It is cheap, so that too many can be refused."""
        return ranks

    @property
    def source_file(self) -> SourceFile | None:
        """The user's program, script or algorithm, if it is in a file."""
        return None

    @property
    def msccl(self) -> MscclFile | None:
        """The algorithm, if it is an MSCCL file. That is data, which can only move and reduce chunks."""
        return None

    def with_source_file(self, file: SourceFile) -> Self:
        """Only for a program that has a `source_file`, which every kind keeps in its field `file`."""
        return replace(self, file=file)

    @property
    def step_count(self) -> int:
        """The steps that the job is known to take. 0 if it runs until it is cancelled."""
        return 1

    @property
    def is_endless(self) -> bool:
        return self.step_count == 0

    @property
    def marks_own_steps(self) -> bool:
        """Whether a user's code decides which ranks call `step`, and when."""
        return False

    @property
    def uses_load_store(self) -> bool:
        """Whether it may call `load` or `store`. Their short path lowers the lookahead between workers."""
        return self.runs_user_code

    @property
    def latency_target(self) -> int | None:
        """For a job whose steps are requests that arrive by themselves: how long each may take, in ps."""
        return None

    @property
    def has_free_computing(self) -> bool:
        """Whether its steps would compute, and are not charged for that. They then give no step time."""
        return False

    @property
    def may_compute(self) -> bool:
        """Whether it may spend time computing, which a slow xPU would stretch."""
        return self.runs_user_code and not self.has_free_computing

    @property
    def may_outlast_a_time_limit(self) -> bool:
        """Whether what it has done by then is a result, as where a flow's size stands for "until the end"."""
        return False

    @property
    def most_bytes_at_full(self) -> int | None:
        """For a job that reuses its buffers, so that memory does not bound what its ranks get in a step."""
        return None

    def bus_factor(self, ranks: int) -> float:
        """The ratio of bus bandwidth to the rate of its payload."""
        return 1

    def received_per_step(self, ranks: int) -> float:
        """About the bytes that reach all its ranks in one step, or 0 if only the program knows."""
        return (self.payload_per_rank(ranks) or 0) * self.bus_factor(ranks) * ranks

    def ranks_used(self, ranks: int) -> int:
        """Of so many that it is offered. The other xPUs are left out of the job."""
        return ranks

    def warnings(self) -> list[str]:
        """What the result should say of the job itself, however it ends."""
        return []

    def xpus_in_use(self, xpus: Sequence[int]) -> Iterable[int]:
        """Those of the job's xPUs that may send or receive anything."""
        return xpus

    def flow_times(self, returned: Sequence[Any], so_far: Sequence[FlowsSoFar]) -> list[FlowTime] | None:
        """The job's flows, from what each rank returned. None if what ranks return is their result."""
        return None

    def has_checked_anything(self, ranks: int, finished: Collection[int], has_ended_a_step: bool) -> bool:
        """Asked of a job that was stopped from outside. `finished` are the ranks that ran to their end."""
        return has_ended_a_step or len(finished) == ranks

    def slow_imports(self) -> list[str]:
        """The modules to import once before workers are forked, since every rank would import them."""
        source = self.source_file.source if self.source_file else ""
        if "ml_dtypes" in source or "fp8" in source or getattr(self, "dtype", None) == "bf16":
            return ["ml_dtypes"]
        return []

    def _fields_as_options(self) -> dict[str, Any]:
        """A field that has the name of an option holds that option's value."""
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if name in JOB_OPTIONS and value is not None}


class SteppedProgram(Program, frozen=True, kw_only=True):
    """A built-in job that repeats one step: a collective or a workload."""

    # The name of a built-in algorithm, or the path of `file`. With None, each call chooses its own.
    algo: str | None = None
    # 0 for as many as fit before the job is cancelled.
    iters: int = 1
    file: SourceFile | None = None

    @abstractmethod
    async def main(self, xpu: Xpu) -> Any:
        """What each rank runs. It must check all that it gets, and call `xpu.step()` after each step."""

    @abstractmethod
    async def flow_main(self, ranks: AllRanks) -> Sequence[Any] | None:
        """The same steps for all ranks at once, with sizes in place of data."""

    def load_main(self, modules: Modules) -> Main:
        return self.main

    @property
    def runs_user_code(self) -> bool:
        return self.file is not None and not is_msccl_file(self.file.path)

    @property
    def msccl(self) -> MscclFile | None:
        if self.file is None or self.runs_user_code:
            return None
        return checked_file(self.file.path, self.file.source)

    def warnings(self) -> list[str]:
        return list(self.msccl.warnings) if self.msccl else []

    @property
    def source_file(self) -> SourceFile | None:
        return self.file

    @property
    def step_count(self) -> int:
        return self.iters

    def options(self) -> dict[str, Any]:
        options = self._fields_as_options()
        if self.file:
            options["algo"] = self.file
        return options

    def steps(self) -> Iterable[int]:
        return range(self.iters) if self.iters else itertools.count()

    async def prepare_algorithm(self, xpu: Xpu, max_bytes: int) -> None:
        """Runs the `setup` of a user's algorithm, if there is one, before anything is timed."""
        if msccl := self.msccl:
            xpu._user_algorithms[msccl.schedule.path] = MscclAlgorithm(msccl, is_built_in_job=True)
        elif self.file:
            algorithm = UserAlgorithm(xpu, self.file)
            xpu._user_algorithms[self.file.path] = algorithm
            await algorithm.prepare(xpu, max_bytes)
            await untimed_barrier(xpu)


async def untimed_barrier(xpu: Xpu) -> None:
    """Keeps a rank that was slow in the untimed part from making the others' timed part look slow."""
    await xpu._collective("line up", lambda scope: scope.barrier())


def require_complete(kinds: Iterable[type[Program]]) -> None:
    """A msgspec struct is no `ABC`, and even that would fail only once a job of the kind is made."""
    for kind in kinds:
        missing = [name for name in dir(kind) if getattr(getattr(kind, name), "__isabstractmethod__", False)]
        if missing:
            raise TypeError(f"{kind.__module__}.{kind.__name__} must define {', '.join(missing)}")
