"""The jobs of a run from what the user asked for, checked before anything is launched."""

from __future__ import annotations

from pathlib import Path

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import (
    BuiltInOptions,
    JobOptions,
    RaceOptions,
    ScriptOptions,
    as_job_options,
    is_msccl_file,
    is_python_file,
    options_in,
)
from fabriclab.model.routes import require_small_tables
from fabriclab.model.schedule import Schedule, parse_schedule
from fabriclab.nodes.job import WORKLOADS, Job, JobSet
from fabriclab.nodes.job_kinds.base import Program
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.nodes.job_kinds.reader import OptionReader, XpuFigures
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.nodes.job_kinds.workload import Workload
from fabriclab.numerics import values
from fabriclab.orchestrator.files.flows import read_flows
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.jobs.job_file import load_jobs, read_job_file
from fabriclab.orchestrator.jobs.models import with_model_read
from fabriclab.orchestrator.jobs.msccl import ranks_of_algorithm
from fabriclab.orchestrator.jobs.nodes import place_nodes
from fabriclab.orchestrator.jobs.programs import read_program
from fabriclab.orchestrator.jobs.scripts import read_script
from fabriclab.orchestrator.jobs.spare_servers import count_spare_servers, whole_servers, xpus_of_last_servers
from fabriclab.orchestrator.jobs.traces import read_trace
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS
from fabriclab.orchestrator.topology.loading.load import Topology

# The options that say what kind a job is. With none of them, it is an allreduce.
_SCRIPT_KINDS = ("script", "module")
_BUILT_IN_KINDS = ("workload", "collective")
_KINDS = (*_SCRIPT_KINDS, "program", "flows", "trace", *_BUILT_IN_KINDS)


def count_ranks(wanted: int | str | None, topology: Topology, spell: Spelling) -> int:
    wiring = topology.wiring
    with option(spell("ranks")):
        return wiring.xpus - wiring.spares if wanted is None else whole_number(wanted, 1, wiring.xpus)


def build_job_set(
    options: JobOptions,
    topology: Topology,
    spell: Spelling,
    *,
    may_be_endless: bool = False,
    is_recorded: bool = False,
    fidelity: Fidelity | None = None,
) -> JobSet:
    """`is_recorded` says that fabriclab wrote the options, as in a run folder or an exported drill.

    Without a `fidelity`, it is that of the job file, or else full.
    """
    if options.get("ranks") is None and (usual := ranks_of_algorithm(options.get("algo"), topology, spell)):
        options = {**options, "ranks": usual}
    ranks = count_ranks(options.get("ranks"), topology, spell)
    if options.get("job") is not None:
        return _from_job_file(
            options, topology, spell, usable_xpus=ranks, is_recorded=is_recorded, fidelity=fidelity
        )
    fidelity = fidelity or Fidelity.FULL
    members: list[int] = []
    if any(options.get(key) is not None for key in _SCRIPT_KINDS):
        options, members = place_nodes(options, topology.wiring, spell)
        ranks = count_ranks(options.get("ranks"), topology, spell)
    with option(spell("spare_servers")):
        spare_servers = count_spare_servers(options.get("spare_servers"), topology.wiring)
    if spare_servers:
        # The nodes may leave xPUs out, and the spare servers come after the last that they use.
        taken = members[-1] + 1 if members else ranks
        taken, spares = _make_room_for_servers(options, topology, taken, spare_servers, spell)
        ranks = len(members) or taken
        spares += taken - ranks
    else:
        with option(spell("spares")):
            ranks, spares = _make_room_for_spares(options, topology, ranks)
    others = sorted(set(range(topology.wiring.xpus)).difference(members))
    xpus = [*members, *others][: ranks + spares]
    job = build_job(
        topology,
        options,
        xpus,
        spares=spares,
        spell=spell,
        fidelity=fidelity,
        is_recorded=is_recorded,
        may_be_endless=may_be_endless,
    )
    return JobSet([job], fidelity=fidelity)


def _make_room_for_spares(options: JobOptions, topology: Topology, ranks: int) -> tuple[int, int]:
    """The ranks and the spares. Unless the user has given their number, the ranks yield to the spares."""
    xpus = topology.wiring.xpus
    may_restart = str(options.get("max_restarts") or 0).strip() != "0"
    if options.get("spares") is not None:
        spares = whole_number(options["spares"], 0, MAX_XPUS)
    elif may_restart:
        spares = xpus - ranks
    else:
        spares = min(topology.wiring.spares, xpus - ranks)
    if options.get("ranks") is None:
        ranks = max(1, min(ranks, xpus - spares))
    if ranks + spares > xpus:
        raise ConfigError(f"{ranks} ranks and {spares} spares do not fit {xpus} xPUs; raise shape.xpus")
    return ranks, spares


def _make_room_for_servers(
    options: JobOptions, topology: Topology, ranks: int, servers: int, spell: Spelling
) -> tuple[int, int]:
    """The ranks and all the spares. The xPUs between the last rank and the spare servers are spares too."""
    wiring = topology.wiring
    with option(spell("spares")):
        singles = whole_number(options.get("spares") or 0, 0, MAX_XPUS)
    if options.get("ranks") is None:
        reserved = xpus_of_last_servers(wiring, range(wiring.xpus), servers)
        ranks = max(1, reserved[0] - singles)
    with option(spell("spare_servers")):
        whole = whole_servers(wiring, range(ranks + singles, wiring.xpus), servers)
    last_spare = whole[servers - 1][-1]
    return ranks, last_spare + 1 - ranks


def _from_job_file(
    options: JobOptions,
    topology: Topology,
    spell: Spelling,
    *,
    usable_xpus: int,
    is_recorded: bool,
    fidelity: Fidelity | None,
) -> JobSet:
    given = _given_keys(options)
    for_all = {
        key: value for key, value in options.items() if key in given and key in options_in(RaceOptions)
    }
    for key in given:
        if key not in ("job", "ranks", *for_all):
            raise ConfigError(f"{spell(key)}: each job of a job file has its own; write it there")
    source = read_job_file(options["job"], spell("job"))

    def build(own: JobOptions, xpus: list[int], spares: int, spell_own: Spelling, fidelity: Fidelity) -> Job:
        return build_job(
            topology,
            as_job_options({**own, **for_all}),
            xpus,
            spares=spares,
            spell=lambda key: spell(key) if key in for_all else spell_own(key),
            fidelity=fidelity,
            may_be_endless=True,
            is_recorded=is_recorded,
        )

    job_set = load_jobs(source, topology, usable_xpus, build, fidelity)
    last_xpu = max(max(job.xpus) for job in job_set.jobs)
    if options.get("ranks") is not None and last_xpu >= usable_xpus:
        raise ConfigError(f"{spell('ranks')}: the job file names xpu{last_xpu}; use {last_xpu + 1} or more")
    return job_set


def build_job(
    topology: Topology,
    options: JobOptions,
    xpus: list[int],
    spares: int,
    spell: Spelling,
    fidelity: Fidelity = Fidelity.FULL,
    *,
    may_be_endless: bool,
    is_recorded: bool = False,
) -> Job:
    """One job on `xpus`, of which the last are its spares."""
    _require_one_kind(_given_keys(options), spell)
    _require_within_fidelity(options, topology, fidelity, spell)
    schedule = _schedule_of(options, fidelity, spell)
    races = _checks_races(options, fidelity, spell)
    options = with_model_read(options, spell)
    members = xpus[: len(xpus) - spares]
    algorithms = Algorithms(topology, members)
    given = OptionReader(
        options,
        ranks=len(members),
        spell=spell,
        algorithms=algorithms,
        is_recorded=is_recorded,
        xpu=XpuFigures(tflops=topology.keys.xpu.tflops, memory=topology.keys.xpu.memory),
    )
    program = _program_of(options, given, topology, members, spell)
    if program.is_endless and not may_be_endless:
        raise given.error("iters", "0 runs until it is cancelled, so it is only for submit; use 1 or more")
    params = options.get("params") or {}
    if isinstance(program, TraceProgram):
        # Its graphs already have what the parameters said, and its files may be for fewer ranks.
        params = {}
        xpus = xpus[: program.trace.ranks + spares]
    xpus = xpus[: program.ranks_used(len(members)) + spares]
    if params and not (program.runs_user_code or isinstance(program, Workload)):
        raise ConfigError(
            f"{spell('params')} is only read by a program, a workload, a trace or an algorithm's file; "
            "leave it out"
        )
    try:
        packed_params = values.pack(dict(params))
    except (TypeError, ValueError) as error:
        raise given.error("params", str(error)) from None
    return Job(
        program=program, xpus=xpus, spares=spares, params=packed_params, schedule=schedule, races=races
    )


def _checks_races(options: JobOptions, fidelity: Fidelity, spell: Spelling) -> bool:
    wanted = options.get("races")
    with option(spell("races")):
        if not isinstance(wanted, bool | None):
            raise ConfigError(f"expected true or false, not {wanted!r:.60}")
        if wanted and not fidelity.has_bytes:
            raise ConfigError(fidelity.refusal("the race checker", Fidelity.FULL, spell))
    return bool(wanted)


def _schedule_of(options: JobOptions, fidelity: Fidelity, spell: Spelling) -> Schedule:
    if options.get("schedule") is None:
        return Schedule.NATURAL
    with option(spell("schedule")):
        schedule = parse_schedule(options["schedule"])
        if schedule is Schedule.HOSTILE and not fidelity.has_frames:
            raise ConfigError(fidelity.refusal("the hostile schedule", Fidelity.TIMING, spell))
    return schedule


def _require_within_fidelity(
    options: JobOptions, topology: Topology, fidelity: Fidelity, spell: Spelling
) -> None:
    """It comes before an algorithm is chosen, which is slow on a large fabric."""
    code = [key for key in (*_SCRIPT_KINDS, "program") if options.get(key) is not None]
    if is_python_file(options.get("algo")):
        code.append("algo")
    for key in code:
        subject, least = "code of your own may read its data, and so", Fidelity.FULL
        if key in _SCRIPT_KINDS:
            subject, least = "a PyTorch script", Fidelity.TIMING
        if not fidelity.covers(least):
            raise ConfigError(f"{spell(key)}: {fidelity.refusal(subject, least, spell)}")
    if not fidelity.has_frames:
        if is_msccl_file(options.get("algo")):
            raise ConfigError(f"{spell('algo')}: {fidelity.refusal('an MSCCL file', Fidelity.TIMING, spell)}")
        return
    try:
        require_small_tables(topology.wiring)
    except ConfigError as error:
        if code or is_msccl_file(options.get("algo")):
            raise
        raise ConfigError(f"{error}. To run it whole, try {Fidelity.FLOW.as_option(spell)}") from None


def _given_keys(options: JobOptions) -> list[str]:
    """Empty parameters count as left out, since every command passes them."""
    keys = [key for key, value in options.items() if value is not None]
    return [key for key in keys if key != "params" or options["params"]]


def _require_one_kind(given: list[str], spell: Spelling) -> None:
    kinds = [key for key in _KINDS if key in given]
    kind = kinds[0] if kinds else "collective"
    foreign = kinds[1:]
    if kind not in _BUILT_IN_KINDS:
        foreign += [key for key in options_in(BuiltInOptions) if key in given]
    if kind in _SCRIPT_KINDS and "algo" in foreign:
        foreign.remove("algo")
    if kind == "trace":
        foreign = [key for key in foreign if key not in ("algo", "iters")]
    elif "trace_groups" in given:
        raise ConfigError(f"{spell('trace_groups')}: is only for a trace; leave it out, or name a trace")
    if foreign:
        raise ConfigError(f"{spell(kind)} and {spell(foreign[0])} belong to different jobs; leave one out")
    for key in options_in(ScriptOptions):
        if key in given and kind not in _SCRIPT_KINDS:
            raise ConfigError(f"{spell(key)}: is only for a PyTorch script; leave it out, or name a script")


def _program_of(
    options: JobOptions, given: OptionReader, topology: Topology, members: list[int], spell: Spelling
) -> Program:
    if given.has_option("script") or given.has_option("module"):
        return read_script(options, given, topology.wiring, members)
    if given.has_option("program"):
        return read_program(options["program"])
    if given.has_option("flows"):
        return FlowsProgram(read_flows(Path(str(options["flows"])), given.ranks))
    if given.has_option("trace"):
        return read_trace(given, spell, topology, members)
    if given.has_option("workload"):
        return given.option("workload", _workload_named, None).from_options(given)
    return CollectiveProgram.from_options(given)


def _workload_named(spelling: object) -> type[Workload]:
    name = str(spelling).strip().lower()
    if name not in WORKLOADS:
        raise ConfigError(f"'{spelling}' is not a workload; {suggest(name, WORKLOADS)}")
    return WORKLOADS[name]
