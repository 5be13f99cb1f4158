"""A job as the xPUs are told it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from fabriclab.numerics.dtypes import item_size


class FileProgram(msgspec.Struct, frozen=True, tag=True):
    """The source travels with the job, so every rank runs what was checked."""

    path: str
    source: str
    # For workers that cannot see its folder: the files beside it that it imports.
    helpers: dict[str, bytes] | None = None


SourceFile = FileProgram


class CollectiveProgram(msgspec.Struct, frozen=True, tag=True):
    collective: str
    size: int
    dtype: str
    op: str
    # A built-in algorithm's name, or the path of `file`.
    algo: str
    # 0 for as many as fit before it is cancelled.
    iters: int
    root: int
    file: FileProgram | None
    # The largest size that the file's `setup` must allow for.
    max_bytes: int
    measured: bool = False
    checked: bool = True
    # How many of `iters` are not timed.
    warmup: int = 0


@dataclass
class Measurement:
    """What each rank of a measured collective returns: when each iteration started and ended, in ps."""

    starts: list[int]
    ends: list[int]
    wrong: int


class PairProgram(msgspec.Struct, frozen=True, tag=True):
    operation: str
    size: int
    iters: int
    warmup: int


@dataclass
class PairMeasurement:
    latencies: list[int]
    stream_ends: list[int]
    wrong: int


class Flow(msgspec.Struct, frozen=True, array_like=True):
    src: int
    dst: int
    size: int
    start: int


class FlowsProgram(msgspec.Struct, frozen=True, tag=True):
    flows: list[Flow]


class Moe(msgspec.Struct, frozen=True, tag="moe"):
    dtype: str
    # On each rank.
    tokens: int
    hidden: int
    experts: int
    top_k: int
    skew: float
    # For each token that an expert gets.
    compute: int

    def max_bytes(self, ranks: int) -> int:
        """At worst one rank gets every choice of every token."""
        return ranks * self.tokens * self.top_k * self.hidden * item_size(self.dtype)


class Training(msgspec.Struct, frozen=True, tag="training"):
    dtype: str
    size: int
    buckets: int
    compute: int

    def max_bytes(self, ranks: int) -> int:
        return -(-self.size // item_size(self.dtype) // self.buckets) * item_size(self.dtype)


class Inference(msgspec.Struct, frozen=True, tag="inference"):
    dtype: str
    size: int
    layers: int
    compute: int
    # The mean time between requests.
    interval: int
    target: int

    def max_bytes(self, ranks: int) -> int:
        return self.size


class Incast(msgspec.Struct, frozen=True, tag="incast"):
    size: int
    root: int
    senders: int


class Permutation(msgspec.Struct, frozen=True, tag="permutation"):
    size: int


Work = Moe | Training | Inference | Incast | Permutation


class WorkloadProgram(msgspec.Struct, frozen=True, tag=True):
    """`iters`, `algo` and `file` are as in a collective, but with no `algo` each call chooses its own."""

    work: Work
    iters: int
    algo: str | None
    file: FileProgram | None

    @property
    def name(self) -> str:
        return str(self.work.__struct_config__.tag)


class FunctionProgram(msgspec.Struct, frozen=True, tag=True):
    name: str
    pickled: bytes


class ScriptProgram(msgspec.Struct, frozen=True, tag=True):
    """A PyTorch script, which is `file` or else `module`."""

    file: FileProgram | None
    module: str
    arguments: list[str]
    nodes: int
    max_restarts: int
    # Floating-point operations a second, or 0 if they take no time.
    compute_rate: int
    algo: str | None
    # These are of the machine that it runs on, and are filled in as it starts.
    folder: str = ""
    environment: dict[str, str] = {}
    store: str = ""
    stall_seconds: float = 0

    @property
    def name(self) -> str:
        return self.file.path if self.file else self.module


class Reservation(msgspec.Struct, frozen=True, omit_defaults=True):
    traffic_class: str | None = None
    priority: int | None = None
    bandwidth: int | None = None
    reduce_slots: int | None = None


class Tenant(msgspec.Struct, frozen=True):
    """One of the jobs on a fabric."""

    name: str
    job: Job
    # Those of its ranks, and then its spares.
    xpus: Sequence[int]
    background: bool = False
    reservation: Reservation = Reservation()

    @property
    def members(self) -> Sequence[int]:
        return self.xpus[: self.job.ranks]

    @property
    def ranks(self) -> int:
        return self.job.ranks


class SharedProgram(msgspec.Struct, frozen=True, tag=True):
    """Several jobs at once. The job that holds it counts the ranks of those in the foreground."""

    tenants: list[Tenant]
    isolated: bool


# These run `iters` steps, with an algorithm that may be in a file.
Stepped = CollectiveProgram | WorkloadProgram
Program = Stepped | PairProgram | FlowsProgram | FileProgram | FunctionProgram | ScriptProgram | SharedProgram


class Job(msgspec.Struct, frozen=True):
    """Alone on a fabric, rank r starts on xPU r, and the spares come next."""

    program: Program
    ranks: int
    params: bytes
    spares: int = 0

    @property
    def tenants(self) -> list[Tenant]:
        if isinstance(self.program, SharedProgram):
            return self.program.tenants
        return [Tenant("job", self, range(self.ranks + self.spares))]

    @property
    def jobs(self) -> list[Tenant]:
        return self.tenants

    @property
    def xpus_in_use(self) -> tuple[int, ...]:
        """The xPUs that may send or receive anything, in ascending order."""
        xpus: set[int] = set()
        for tenant in self.tenants:
            program = tenant.job.program
            if isinstance(program, FlowsProgram) and program.flows:
                xpus.update(tenant.xpus[rank] for flow in program.flows for rank in (flow.src, flow.dst))
            else:
                xpus.update(tenant.xpus)
        return tuple(sorted(xpus))

    @property
    def file(self) -> FileProgram | None:
        """The user's program or algorithm, if it is in a file."""
        if isinstance(self.program, Stepped | ScriptProgram):
            return self.program.file
        return self.program if isinstance(self.program, FileProgram) else None

    @property
    def is_endless(self) -> bool:
        return isinstance(self.program, Stepped) and not self.program.iters

    @property
    def runs_user_code(self) -> bool:
        if isinstance(self.program, SharedProgram):
            return any(each.job.runs_user_code for each in self.program.tenants)
        return self.file is not None or isinstance(self.program, FunctionProgram | ScriptProgram)

    @property
    def marks_own_steps(self) -> bool:
        """Whether a user's code decides which ranks call `step`, and when."""
        return isinstance(self.program, FileProgram | FunctionProgram | ScriptProgram)

    @property
    def runs_scripts(self) -> bool:
        return any(isinstance(each.job.program, ScriptProgram) for each in self.tenants)
