"""The jobs of a run, each placed on its xPUs. This is what workers and clusters are sent."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job import Reservation
from fabriclab.model.schedule import Schedule
from fabriclab.nodes.job_kinds.base import Program, require_complete
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.nodes.job_kinds.point_to_point import PairProgram
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.nodes.job_kinds.user_code import FileProgram, FunctionProgram
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.nodes.workloads import load_workloads

WORKLOADS = load_workloads()
PROGRAM_KINDS: tuple[type[Program], ...] = (
    CollectiveProgram,
    FlowsProgram,
    PairProgram,
    TraceProgram,
    FileProgram,
    FunctionProgram,
    ScriptProgram,
    *WORKLOADS.values(),
)
require_complete(PROGRAM_KINDS)

if TYPE_CHECKING:
    AnyProgram = Program
else:
    # msgspec decodes a program by its tag, and for that it needs every kind spelt out.
    AnyProgram = functools.reduce(operator.or_, PROGRAM_KINDS)


class Job(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    program: AnyProgram
    # The xPUs of its ranks, in the ranks' order, and then those of its spares.
    xpus: list[int]
    spares: int = 0
    # `xpu.params`, packed.
    params: bytes
    name: str = "job"
    background: bool = False
    reservation: Reservation = Reservation()
    schedule: Schedule = Schedule.NATURAL
    races: bool = False

    def warnings(self) -> list[str]:
        """An MSCCL file's races are known without the checker, so a run without it is not silent on them."""
        msccl = self.program.msccl
        if msccl and msccl.races and not self.races:
            return [f"a race, so a run may be wrong: {msccl.describe_races()}", *self.program.warnings()]
        return self.program.warnings()

    def race_options(self) -> dict[str, Any]:
        """Those of its `RaceOptions` that differ from their defaults."""
        options: dict[str, Any] = {"races": True} if self.races else {}
        if self.schedule is not Schedule.NATURAL:
            options["schedule"] = self.schedule.value
        return options

    @property
    def ranks(self) -> int:
        return len(self.xpus) - self.spares

    @cached_property
    def members(self) -> Sequence[int]:
        """The xPU on which each rank starts."""
        members = self.xpus[: self.ranks]
        # Every remote access looks an xPU up in these, which takes constant time in a range.
        first_xpus = range(self.ranks)
        return first_xpus if members == list(first_xpus) else members

    @property
    def payload_per_step(self) -> float:
        return self.program.received_per_step(self.ranks)

    @property
    def runs_script(self) -> bool:
        return isinstance(self.program, ScriptProgram)


class JobSet(msgspec.Struct, frozen=True, dict=True):
    """The jobs that run together on one fabric."""

    jobs: list[Job]
    # The jobs of a job file get partition keys and are reported by name, even if there is only one.
    is_job_file: bool = False
    # Whether a job's accesses to the xPUs of another are refused.
    isolated: bool = False
    # The one that the jobs were checked for, which a job file may have chosen.
    fidelity: Fidelity = Fidelity.FULL

    @classmethod
    def of_one(cls, program: Program, *, ranks: int, spares: int = 0, params: bytes) -> JobSet:
        """A job that has the fabric to itself. Rank r starts on xPU r, and the spares come next."""
        return cls([Job(program=program, xpus=list(range(ranks + spares)), spares=spares, params=params)])

    @property
    def lone_job(self) -> Job | None:
        """The job, if it has the fabric to itself."""
        return None if self.is_job_file else self.jobs[0]

    @property
    def lone_program(self) -> Program | None:
        return None if self.is_job_file else self.jobs[0].program

    @property
    def ranks(self) -> int:
        """The ranks of all jobs in the foreground."""
        return sum(job.ranks for job in self.jobs if not job.background)

    @property
    def payload_per_step(self) -> float:
        """About the bytes that ranks receive in a step of each foreground job."""
        return sum(job.payload_per_step for job in self.jobs if not job.background)

    @property
    def xpus_in_use(self) -> tuple[int, ...]:
        """The xPUs that may send or receive anything, in ascending order."""
        return tuple(sorted({xpu for job in self.jobs for xpu in job.program.xpus_in_use(job.xpus)}))

    @property
    def runs_user_code(self) -> bool:
        return any(job.program.runs_user_code for job in self.jobs)

    @property
    def schedule(self) -> Schedule:
        """Hostile if that of any job is, since its traffic then changes the times of the others too."""
        is_hostile = any(job.schedule is Schedule.HOSTILE for job in self.jobs)
        return Schedule.HOSTILE if is_hostile else Schedule.NATURAL

    @property
    def checks_races(self) -> bool:
        return any(job.races for job in self.jobs)

    @property
    def runs_scripts(self) -> bool:
        return any(job.runs_script for job in self.jobs)

    @property
    def is_endless(self) -> bool:
        """Whether it runs until it is cancelled. A job file always has a job that ends."""
        return self.lone_program is not None and self.lone_program.is_endless

    def xpus_of_others(self, xpu: int) -> Collection[int]:
        """The xPUs of the other jobs. They do not relay for this xPU, as those in no job do."""
        own = self.job_on(xpu)
        return () if own is None or len(self.jobs) == 1 else self._xpus_beside[own.name]

    @cached_property
    def _xpus_beside(self) -> dict[str, frozenset[int]]:
        return {job.name: frozenset(self._jobs_by_xpu).difference(job.xpus) for job in self.jobs}

    def job_on(self, xpu: int) -> Job | None:
        return self._jobs_by_xpu.get(xpu)

    @cached_property
    def _jobs_by_xpu(self) -> dict[int, Job]:
        return {xpu: job for job in self.jobs for xpu in job.xpus}

    def with_programs(self, change: Callable[[Program], Program]) -> JobSet:
        return replace(self, jobs=[replace(job, program=change(job.program)) for job in self.jobs])
