"""The jobs of a sweep. Each row is a job of its own, on a fresh fabric."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_size
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import JobOptions
from fabriclab.nodes.collectives.kinds import COLLECTIVES, parse_collective
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.point_to_point import OPERATIONS, Operation, PairProgram
from fabriclab.numerics import values
from fabriclab.numerics.arithmetic import OPS
from fabriclab.numerics.dtypes import item_size, parse_dtype
from fabriclab.orchestrator.experiments.bench.nccl_log import without_suffix
from fabriclab.orchestrator.experiments.bench.nccl_table import LoggedCase
from fabriclab.orchestrator.jobs.build import build_job_set, count_ranks
from fabriclab.orchestrator.jobs.msccl import ranks_of_algorithm
from fabriclab.orchestrator.topology.loading.load import Topology

_MAX_ROWS = 10_000
# nccl-tests cuts each rank's chunk to a multiple of this many bytes.
_CHUNK_ALIGNMENT = 16
_OPTIONS_WITH_A_VALUE = (
    "minbytes",
    "maxbytes",
    "stepfactor",
    "stepbytes",
    "iters",
    "dtype",
    "op",
    "root",
    "algo",
    "ranks",
    "params",
)


@dataclass
class SweepRequest:
    """The flags of nccl-tests as they were typed. One that was left out is None."""

    name: str
    minbytes: str | None = None
    maxbytes: str | None = None
    stepfactor: str | None = None
    stepbytes: str | None = None
    iters: str | None = None
    warmup: str | None = None
    dtype: str | None = None
    op: str | None = None
    root: str | None = None
    checked: str = "1"
    algo: str | None = None
    ranks: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    fidelity: Fidelity = Fidelity.FULL
    # Errors name an option by its keyword, unless this gives its flag.
    spell: Spelling = str


class Sweep:
    def __init__(self, request: SweepRequest, topology: Topology, cases: Sequence[LoggedCase] = ()) -> None:
        """`cases` take the place of the request's sizes, types, ops and roots."""
        for key in _OPTIONS_WITH_A_VALUE:
            if getattr(request, key) == "":
                raise ConfigError(f"{request.spell(key)}: is empty; give a value, or leave it out")
        self.fidelity = request.fidelity
        self.is_pair = request.name.lower() in OPERATIONS
        self.name = request.name.lower() if self.is_pair else collective_named(request.name)
        ranks = request.ranks or ranks_of_algorithm(request.algo, topology, request.spell)
        self.ranks = count_ranks(ranks, topology, request.spell)
        if self.ranks < 2:
            either = f"{request.spell('ngpus')} or {request.spell('ranks')}"
            raise ConfigError(f"one rank uses no link; give {self.name} two ranks or more, with {either}")
        with option(request.spell("iters")):
            self.iters = whole_number(request.iters or (100 if self.is_pair else 20), 1, 10**7)
        with option(request.spell("warmup_iters")):
            self.warmup = whole_number(1 if request.warmup is None else request.warmup, 0, 10**7)
        with option(request.spell("check")):
            self.checked = whole_number(request.checked, 0, 10**7) > 0 and request.fidelity.has_bytes
        if cases:
            self.sizes = sorted(case.size for case in cases)
            self.step = "log"
        else:
            self.sizes, self.step = _sizes(request, "64K" if self.is_pair else "1M")
        if self.is_pair:
            self.jobs = self._pair_jobs(request)
        else:
            self.jobs = self._collective_jobs(cases or self._cases(request), request, topology)

    def _pair_jobs(self, request: SweepRequest) -> list[JobSet]:
        for key in ("dtype", "op", "root", "algo", "params"):
            if getattr(request, key):
                raise ConfigError(
                    f"{request.spell(key)} is for collectives, not for {self.name}; leave it out"
                )
        operation = Operation(self.name)
        sizes = [8] if operation.moves_one_word else self.sizes
        programs = (PairProgram(operation, size, self.iters, self.warmup) for size in sizes)
        jobs = (JobSet.of_one(program, ranks=self.ranks, params=values.pack({})) for program in programs)
        return [replace(job, fidelity=self.fidelity) for job in jobs]

    def _cases(self, request: SweepRequest) -> list[LoggedCase]:
        collective = COLLECTIVES[self.name]
        with option(request.spell("dtype")):
            dtypes = (
                list(collective.dtypes) if _is_all(request.dtype) else [parse_dtype(request.dtype or "fp32")]
            )
        every_op = OPS if collective.reduces else ["sum"]
        ops: list[Any] = list(every_op) if _is_all(request.op) else [request.op]
        every_root = range(self.ranks if collective.is_rooted else 1)
        roots: list[Any] = list(every_root) if _is_all(request.root) else [request.root]
        sizes = self.sizes
        if not collective.moves_data:
            # It has no data, so one row tells all.
            sizes = [0]
            dtypes = ["fp32"]
        if len(dtypes) * len(ops) * len(roots) * len(sizes) > _MAX_ROWS:
            raise ConfigError(f"the sweep has more than {_MAX_ROWS:,} rows; narrow it")
        return [
            LoggedCase(self._rounded(size, dtype), dtype, op, root)
            for dtype, op, root, size in itertools.product(dtypes, ops, roots, sizes)
        ]

    def _rounded(self, size: int, dtype: str) -> int:
        """As nccl-tests rounds it, so that the two tables join by size. That may leave 0."""
        unit = _CHUNK_ALIGNMENT * self.ranks if COLLECTIVES[self.name].is_chunked else item_size(dtype)
        return size - size % unit

    def _collective_jobs(
        self, cases: Sequence[LoggedCase], request: SweepRequest, topology: Topology
    ) -> list[JobSet]:
        jobs = []
        for case in cases:
            wanted = JobOptions(
                collective=self.name,
                size=case.size,
                dtype=case.dtype,
                op=case.op,
                algo=request.algo,
                iters=self.warmup + self.iters,
                root=case.root,
                ranks=self.ranks,
                params=request.params,
            )
            jobs.append(build_job_set(wanted, topology, request.spell, fidelity=self.fidelity))
        programs = [each.lone_program for each in jobs if isinstance(each.lone_program, CollectiveProgram)]
        settings = {
            "measured": True,
            "checked": self.checked,
            "warmup": self.warmup,
            "max_bytes": max(each.max_bytes for each in programs),
        }
        return [each.with_programs(lambda program: replace(program, **settings)) for each in jobs]


def _is_all(value: str | None) -> bool:
    return str(value).lower() == "all"


def collective_named(name: str) -> str:
    try:
        return parse_collective(without_suffix(name)).name
    except ConfigError:
        raise ConfigError(
            f"'{name}' is not a benchmark; {suggest(name, (*OPERATIONS, *COLLECTIVES))}"
        ) from None


def _sizes(request: SweepRequest, default_last: str) -> tuple[list[int], str]:
    """The sizes, and the step in nccl-tests' words. As there, a range with no -f steps by -i."""
    with option(request.spell("maxbytes")):
        last = parse_size(request.maxbytes or default_last)
    with option(request.spell("minbytes")):
        first = parse_size(request.minbytes) if request.minbytes else min(8, last)
        last = last if request.maxbytes else max(first, last)
        if first > last:
            limit = f"{request.spell('maxbytes')} {request.maxbytes}"
            raise ConfigError(f"{request.minbytes} is more than {limit}; swap them")
    with option(request.spell("stepfactor")):
        stepped = request.stepbytes or (request.minbytes and request.maxbytes)
        factor = whole_number(request.stepfactor or (1 if stepped else 2), 1, 2**40)
    with option(request.spell("stepbytes")):
        increment = parse_size(request.stepbytes or "1M")
        if factor == 1 and (not increment or (last - first) // increment >= _MAX_ROWS):
            remedy = f"use a larger step, or {request.spell('stepfactor')} 2"
            raise ConfigError(f"gives more than {_MAX_ROWS:,} sizes; {remedy}")
    if factor == 1:
        return list(range(first, last + 1, increment)), f"{increment}(bytes)"
    sizes = [first]
    # A sweep that starts at 0 goes on at 1, since no factor would move it.
    while (size := max(1, sizes[-1] * factor)) <= last:
        sizes.append(size)
    return sizes, f"{factor}(factor)"
