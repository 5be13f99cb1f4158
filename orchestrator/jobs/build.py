"""A job from what the user asked for, checked before anything is launched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.model.job import (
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
from fabriclab.model.job_options import BuiltInOptions, JobOptions, is_python_file, options_in
from fabriclab.model.routes import require_small_tables
from fabriclab.model.trees import trees_for
from fabriclab.nodes.collectives.automatic import Chooser
from fabriclab.nodes.collectives.choice import (
    ARGUMENTS,
    named_algorithm,
)
from fabriclab.numerics import values
from fabriclab.numerics.arithmetic import addend_type
from fabriclab.numerics.dtypes import dtype_named, item_size
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.jobs import programs, scripts
from fabriclab.orchestrator.jobs.collectives import read_collective
from fabriclab.orchestrator.jobs.load import load_jobs, read_job_file
from fabriclab.orchestrator.jobs.workloads import read_workload
from fabriclab.orchestrator.topology.keys.schema import MAX_XPUS
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.tuning import facts_of

_OPTIONS = [key for key in options_in(BuiltInOptions) if key not in ("collective", "workload")]


def count_ranks(wanted: int | str | None, topology: Topology, spell: Spelling) -> int:
    with option(spell("ranks")):
        wiring = topology.wiring
        return wiring.xpus - wiring.spares if wanted is None else whole_number(wanted, 1, wiring.xpus)


def build_job(
    request: JobOptions,
    topology: Topology,
    spell: Spelling,
    *,
    may_be_endless: bool = False,
    is_recorded: bool = False,
) -> Job:
    """`is_recorded` says that fabriclab wrote the options, as in a run folder or an exported drill.

    Version 0.1 wrote down options that had no effect. A record loses them, where a user's are refused.
    """
    ranks = count_ranks(request.get("ranks"), topology, spell)
    if request.get("job") is not None:
        return _several(request, ranks, topology, spell, is_recorded=is_recorded)
    with option(spell("spares")):
        xpus = topology.wiring.xpus
        may_restart = str(request.get("max_restarts") or 0).strip() != "0"
        usual = xpus - ranks if may_restart else min(topology.wiring.spares, xpus - ranks)
        spares = usual if request.get("spares") is None else whole_number(request.get("spares"), 0, MAX_XPUS)
        ranks = max(1, min(ranks, xpus - spares)) if request.get("ranks") is None else ranks
        if ranks + spares > xpus:
            raise ConfigError(f"{ranks} ranks and {spares} spares do not fit {xpus} xPUs; raise shape.xpus")
    return build_on(
        topology, request, range(ranks), spares, spell, may_be_endless=may_be_endless, is_recorded=is_recorded
    )


def _several(
    request: JobOptions, usable: int, topology: Topology, spell: Spelling, *, is_recorded: bool
) -> Job:
    for key, value in request.items():
        if key not in ("job", "ranks") and (bool(value) if key == "params" else value is not None):
            raise ConfigError(f"{spell(key)}: each job of a job file has its own; write it there")
    source = read_job_file(request.get("job"), spell("job"))
    build = partial(build_on, topology, may_be_endless=True, is_recorded=is_recorded)
    job = load_jobs(source, topology, usable, build)
    if request.get("ranks") is not None and (last := max(max(each.xpus) for each in job.tenants)) >= usable:
        raise ConfigError(f"{spell('ranks')}: the job file names xpu{last}; use {last + 1} or more")
    return job


def build_on(
    topology: Topology,
    request: JobOptions,
    xpus: Sequence[int],
    spares: int,
    spell: Spelling,
    *,
    may_be_endless: bool,
    is_recorded: bool = False,
) -> Job:
    """One job, with its ranks on `xpus`."""
    ranks = len(xpus)
    kinds = ("script", "module", "program", "flows", "workload", "collective")
    is_script = request.get("script") is not None or request.get("module") is not None
    foreign = [key for key in _OPTIONS if key != "algo"] if is_script else _OPTIONS
    given = [key for key in (*kinds, *foreign) if request.get(key) is not None]
    if len(given) > 1 and (given[0] in kinds[:4] or given[1] in kinds):
        raise ConfigError(f"{spell(given[0])} and {spell(given[1])} belong to different jobs; leave one out")
    for key in () if is_script else scripts.OPTIONS:
        if request.get(key) is not None:
            raise ConfigError(f"{spell(key)}: is only for a PyTorch script; leave it out, or name a script")
    program: Program
    code = request.get("program")
    if is_script:
        program = _script(request, xpus, topology, spell)
    elif isinstance(code, FunctionProgram):
        program = code
    elif callable(code):
        program = programs.from_function(code)
    elif request.get("program") is not None:
        program = programs.from_file(Path(str(request.get("program"))), "main(xpu)")
    elif request.get("flows") is not None:
        program = FlowsProgram(read_flows(Path(str(request.get("flows"))), ranks))
    elif request.get("workload") is not None:
        program = _workload(request, xpus, topology, spell)
    else:
        program = _collective(request, xpus, topology, spell, is_recorded=is_recorded)
    if Job(program, ranks, b"").is_endless and not may_be_endless:
        raise ConfigError(
            f"{spell('iters')}: 0 runs until it is cancelled, so it is only for submit; use 1 or more"
        )
    if (
        request.get("params")
        and request.get("workload") is None
        and not Job(program, ranks, b"").runs_user_code
    ):
        raise ConfigError(
            f"{spell('params')} is only read by a program, a workload or an algorithm's file; leave it out"
        )
    try:
        return Job(program, ranks, values.pack(dict(request.get("params") or {})), spares)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{spell('params')}: {error}") from None


def _script(request: JobOptions, xpus: Sequence[int], topology: Topology, spell: Spelling) -> ScriptProgram:
    if request.get("params"):
        raise ConfigError(f"{spell('params')}: a script has arguments instead; put them after its name")
    with option(spell("algo")):
        if is_python_file(request.get("algo")):
            raise ConfigError("a script takes only the built-in algorithms; name one, such as ring")
        algo = (
            None
            if request.get("algo") is None
            else algorithm_for("allreduce", request.get("algo"), 0, xpus, topology)
        )
    return scripts.read_script(request, len(xpus), algo, spell)


def _workload(
    request: JobOptions, xpus: Sequence[int], topology: Topology, spell: Spelling
) -> WorkloadProgram:
    work, iters = read_workload(request, len(xpus), spell)
    if request.get("algo") is None:
        return WorkloadProgram(work, iters, None, None)
    if isinstance(work, Incast | Permutation):
        raise ConfigError(f"{spell('algo')}: this workload makes puts, and no collective; leave it out")
    collectives = ("dispatch", "combine") if isinstance(work, Moe) else ("allreduce",)
    file = _algorithm_file(request, collectives)
    with option(spell("algo")):
        names = [
            file.path if file else algorithm_for(each, request.get("algo"), 0, xpus, topology)
            for each in collectives
        ]
    return WorkloadProgram(work, iters, names[0], file)


def _algorithm_file(request: JobOptions, collectives: Sequence[str]) -> FileProgram | None:
    headings = (f"{each}(group, {ARGUMENTS[each]}state)" for each in collectives)
    return (
        programs.from_file(Path(str(request.get("algo"))), *headings)
        if is_python_file(request.get("algo"))
        else None
    )


def algorithm_for(collective: str, wanted: object, size: int, xpus: Sequence[int], topology: Topology) -> str:
    if wanted is None:
        # An estimate would take minutes on a fabric that is too large to run anyway.
        require_small_tables(topology.wiring)
        return Chooser(facts_of(topology), tuple(xpus)).choose(collective, size)
    return named_algorithm(collective, wanted, has_engine=bool(trees_for(topology.engines, xpus)))


def _collective(
    request: JobOptions, xpus: Sequence[int], topology: Topology, spell: Spelling, *, is_recorded: bool
) -> CollectiveProgram:
    call = read_collective(request, len(xpus), spell, is_recorded=is_recorded)
    file = _algorithm_file(request, ("dispatch", "combine") if call.name == "combine" else (call.name,))
    with option(spell("algo")):
        algo = file.path if file else algorithm_for(call.name, request.get("algo"), call.size, xpus, topology)
    widening = 1
    if call.op == "avg":
        widening = addend_type(dtype_named(call.dtype)).itemsize // item_size(call.dtype)
    return CollectiveProgram(
        collective=call.name,
        size=call.size,
        dtype=call.dtype,
        op=call.op,
        algo=algo,
        iters=call.iters,
        root=call.root,
        file=file,
        max_bytes=call.size * widening,
    )
