"""A job from what the user asked for, checked before anything is launched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fabriclab.core import values
from fabriclab.core.arithmetic import addend_type, parse_op
from fabriclab.core.dtypes import FLOATS, dtype_named, item_size, parse_dtype
from fabriclab.core.errors import ConfigError
from fabriclab.core.trees import trees_for
from fabriclab.core.units import parse_size
from fabriclab.nodes.collectives.choice import (
    ARGUMENTS,
    choose_algorithm,
    is_file,
    parse_collective,
    spans_hosts,
)
from fabriclab.nodes.jobs.cases import MOE_HIDDEN
from fabriclab.nodes.jobs.spec import (
    CollectiveProgram,
    FileProgram,
    FlowsProgram,
    FunctionProgram,
    Incast,
    Job,
    Moe,
    Permutation,
    Program,
    ScriptProgram,
    WorkloadProgram,
)
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.jobs.load import load_jobs, read_job_file, require_distinct_imports
from fabriclab.orchestrator.run import programs, scripts
from fabriclab.orchestrator.run.request import JobRequest, Spelling, option, whole_elements
from fabriclab.orchestrator.run.workloads import read_workload
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.orchestrator.topology.schema import MAX_XPUS
from fabriclab.orchestrator.topology.tuning import tuning_of

_OPTIONS = ("size", "dtype", "op", "algo", "iters", "root")
_A_PIECE_PER_RANK = ("gather", "scatter", "allgather", "reduce_scatter", "alltoall")


def count_ranks(wanted: int | str | None, topology: Topology, spell: Spelling) -> int:
    with option(spell("ranks")):
        wiring = topology.wiring
        return wiring.xpus - wiring.spares if wanted is None else whole_number(wanted, 1, wiring.xpus)


def build_job(
    request: JobRequest, topology: Topology, spell: Spelling, *, may_be_endless: bool = False
) -> Job:
    ranks = count_ranks(request.ranks, topology, spell)
    if request.job is not None:
        return _several(request, ranks, topology, spell)
    with option(spell("spares")):
        xpus = topology.wiring.xpus
        may_restart = str(request.max_restarts or 0).strip() != "0"
        usual = xpus - ranks if may_restart else min(topology.wiring.spares, xpus - ranks)
        spares = usual if request.spares is None else whole_number(request.spares, 0, MAX_XPUS)
        ranks = max(1, min(ranks, xpus - spares)) if request.ranks is None else ranks
        if ranks + spares > xpus:
            raise ConfigError(f"{ranks} ranks and {spares} spares do not fit {xpus} xPUs; raise shape.xpus")
    return build_on(topology, request, range(ranks), spares, spell, may_be_endless=may_be_endless)


def _several(request: JobRequest, usable: int, topology: Topology, spell: Spelling) -> Job:
    for key, value in vars(request).items():
        if key not in ("job", "ranks") and (bool(value) if key == "params" else value is not None):
            raise ConfigError(f"{spell(key)}: each job of a job file has its own; write it there")
    source = read_job_file(request.job, spell("job"))
    job = load_jobs(source, topology, usable, partial(build_on, topology, may_be_endless=True))
    if request.ranks is not None and (last := max(max(each.xpus) for each in job.tenants)) >= usable:
        raise ConfigError(f"{spell('ranks')}: the job file names xpu{last}; use {last + 1} or more")
    require_distinct_imports(job, source.document)
    return job


def build_on(
    topology: Topology,
    request: JobRequest,
    xpus: Sequence[int],
    spares: int,
    spell: Spelling,
    *,
    may_be_endless: bool,
) -> Job:
    """One job, with its ranks on `xpus`."""
    ranks, kinds = len(xpus), ("script", "module", "program", "flows", "workload", "collective")
    is_script = request.script is not None or request.module is not None
    foreign = [key for key in _OPTIONS if key != "algo"] if is_script else _OPTIONS
    given = [key for key in (*kinds, *foreign) if getattr(request, key) is not None]
    if len(given) > 1 and (given[0] in kinds[:4] or given[1] in kinds):
        raise ConfigError(f"{spell(given[0])} and {spell(given[1])} belong to different jobs; leave one out")
    for key in () if is_script else scripts.OPTIONS:
        if getattr(request, key) is not None:
            raise ConfigError(f"{spell(key)}: is only for a PyTorch script; leave it out, or name a script")
    program: Program
    if is_script:
        program = _script(request, xpus, topology, spell)
    elif isinstance(request.program, FunctionProgram):
        program = request.program
    elif callable(request.program):
        program = programs.from_function(request.program)
    elif request.program is not None:
        program = programs.from_file(Path(str(request.program)), "main(xpu)")
    elif request.flows is not None:
        program = FlowsProgram(read_flows(Path(str(request.flows)), ranks))
    elif request.workload is not None:
        program = _workload(request, xpus, topology, spell)
    else:
        program = _collective(request, xpus, topology, spell)
    if Job(program, ranks, b"").is_endless and not may_be_endless:
        raise ConfigError(
            f"{spell('iters')}: 0 runs until it is cancelled, so it is only for submit; use 1 or more"
        )
    if request.params and request.workload is None and not Job(program, ranks, b"").runs_user_code:
        raise ConfigError(
            f"{spell('params')} is only read by a program, a workload or an algorithm's file; leave it out"
        )
    try:
        return Job(program, ranks, values.pack(dict(request.params)), spares)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{spell('params')}: {error}") from None


def _script(request: JobRequest, xpus: Sequence[int], topology: Topology, spell: Spelling) -> ScriptProgram:
    if request.params:
        raise ConfigError(f"{spell('params')}: a script has arguments instead; put them after its name")
    with option(spell("algo")):
        if is_file(request.algo):
            raise ConfigError("a script takes only the built-in algorithms; name one, such as ring")
        algo = None if request.algo is None else _algorithm("allreduce", request.algo, 0, xpus, topology)
    return scripts.read_script(request, len(xpus), algo, spell)


def _workload(
    request: JobRequest, xpus: Sequence[int], topology: Topology, spell: Spelling
) -> WorkloadProgram:
    work, iters = read_workload(request, len(xpus), spell)
    if request.algo is None:
        return WorkloadProgram(work, iters, None, None)
    if isinstance(work, Incast | Permutation):
        raise ConfigError(f"{spell('algo')}: this workload makes puts, and no collective; leave it out")
    collectives = ("dispatch", "combine") if isinstance(work, Moe) else ("allreduce",)
    file = _algorithm_file(request, collectives)
    with option(spell("algo")):
        names = [
            file.path if file else _algorithm(each, request.algo, 0, xpus, topology) for each in collectives
        ]
    return WorkloadProgram(work, iters, names[0], file)


def _algorithm_file(request: JobRequest, collectives: Sequence[str]) -> FileProgram | None:
    headings = (f"{each}(group, {ARGUMENTS[each]}state)" for each in collectives)
    return programs.from_file(Path(str(request.algo)), *headings) if is_file(request.algo) else None


def _algorithm(collective: str, wanted: object, size: int, xpus: Sequence[int], topology: Topology) -> str:
    has_engine, wiring = bool(trees_for(topology.engines, xpus)), topology.wiring
    has_tiers = wiring.has_scale_up and spans_hosts(wiring.domain_of, xpus)
    return choose_algorithm(collective, wanted, size, len(xpus), has_engine, has_tiers, tuning_of(topology))


def _collective(
    request: JobRequest, xpus: Sequence[int], topology: Topology, spell: Spelling
) -> CollectiveProgram:
    ranks = len(xpus)

    def given(key: str, default: object) -> Any:
        return default if getattr(request, key) is None else getattr(request, key)

    with option(spell("collective")):
        name = parse_collective(str(given("collective", "allreduce")))
    with option(spell("dtype")):
        dtype = parse_dtype(str(given("dtype", "fp32")))
        if name == "combine" and dtype not in FLOATS:
            raise ConfigError(f"combine adds weighted floats; use {', '.join(FLOATS)}")
    with option(spell("size")):
        size = _usable_size(name, parse_size(given("size", "1MiB")), dtype, ranks)
    with option(spell("op")):
        op = parse_op(given("op", "sum"))
    with option(spell("iters")):
        iters = whole_number(given("iters", 1), 0, 10**9)
    with option(spell("root")):
        root = whole_number(given("root", 0), 0, ranks - 1)
    file = _algorithm_file(request, ("dispatch", name) if name == "combine" else (name,))
    with option(spell("algo")):
        algo = file.path if file else _algorithm(name, request.algo, size, xpus, topology)
    widening = addend_type(dtype_named(dtype)).itemsize // item_size(dtype) if op == "avg" else 1
    return CollectiveProgram(name, size, dtype, op, algo, iters, root, file, size * widening)


def _usable_size(collective: str, size: int, dtype: str, ranks: int) -> int:
    """Rounded down to equal pieces, as nccl-tests does, or to whole tokens."""
    item = item_size(dtype)
    whole_elements(size, dtype)
    unit = item * (ranks if collective in _A_PIECE_PER_RANK else 1)
    if collective in ("dispatch", "combine") and size > MOE_HIDDEN * item:
        unit = MOE_HIDDEN * item
    return 0 if collective == "barrier" else size - size % unit
