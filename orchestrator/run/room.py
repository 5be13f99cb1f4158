"""Refuses a job that is too large for its fidelity, and names the next one to try."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.core.units import format_size
from fabriclab.model.fidelity import Fidelity
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.jobs.memory import demand_of
from fabriclab.orchestrator.run.modelled import require_modelled
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import AUTO_BYTES, burst_in_force, largest_burst
from fabriclab.orchestrator.workers.limits import TooLarge, require_room, require_room_for_flows

# A frame or a burst takes about 100 us of CPU time on its way, so a step of more would take hours.
_MOST_FRAMES_IN_A_STEP = 10**8
_FRAMES_WORTH_A_REMARK = 200_000


def require_fit(
    topology: Topology,
    job_set: JobSet,
    fidelity: Fidelity,
    *,
    processes: int,
    has_time_limit: bool,
    spell: Spelling,
) -> None:
    if not fidelity.has_frames:
        counts = (
            job.program.flow_count(job.ranks, Algorithms(topology, job.members)) for job in job_set.jobs
        )
        # Each queue pair is routed by itself.
        queue_pairs = max(keys.transport.connections for keys in topology.keys.networks)
        require_room_for_flows(topology.wiring, queue_pairs * sum(counts))
        return
    if fidelity.has_bytes:
        _require_few_bytes(job_set, spell)
    try:
        _require_room(topology, job_set, fidelity, processes, spell)
    except TooLarge as error:
        remedies = _scaling_a_trace(job_set) + _next_to_try(topology, job_set, fidelity, spell)
        raise ConfigError(f"{error}{remedies}") from None
    # Whoever sets a time limit may mean a size to outlast it.
    if has_time_limit:
        return
    # Memory bounds any other step with real bytes. A trace holds only one of its many calls at a time.
    if not fidelity.has_bytes or _has_trace(job_set):
        _require_few_frames(topology, job_set, spell)


def remark_on_a_long_step(topology: Topology, job_set: JobSet, spell: Spelling) -> str | None:
    """A user who names a file or a model has not chosen its sizes, and may not expect them to take long."""
    if not (job_set.fidelity.has_frames and _has_many_calls(job_set)):
        return None
    frames = _frames_in_a_step(topology, job_set)
    if frames < _FRAMES_WORTH_A_REMARK:
        return None
    how_long = "hours" if frames > _MOST_FRAMES_IN_A_STEP / 4 else "minutes"
    step = "pass" if _has_trace(job_set) else "step"
    remark = f"a {step} moves about {frames:,} frames or bursts, which may take {how_long}"
    return remark + _scaling_a_trace(job_set) + _next_to_try(topology, job_set, job_set.fidelity, spell)


def _require_room(
    topology: Topology, job_set: JobSet, fidelity: Fidelity, processes: int, spell: Spelling
) -> None:
    require_room(topology.wiring, demand_of(job_set, topology, fidelity), processes, spell("workers"))


def _frames_in_a_step(topology: Topology, job_set: JobSet) -> int:
    burst_bytes = max(
        largest_burst(topology, network) * topology.keys_of(network).transport.mtu
        for network in topology.wiring.network_ids
    )
    return round(job_set.payload_per_step / burst_bytes)


def _require_few_bytes(job_set: JobSet, spell: Spelling) -> None:
    for job in job_set.jobs:
        most = job.program.most_bytes_at_full
        if most is not None and job.payload_per_step > most:
            raise ConfigError(
                f"one step of {job.program.describe()} moves {format_size(job.payload_per_step)}, "
                f"and may move {format_size(most)} with real bytes; use {Fidelity.FLOW.as_option(spell)}"
            )


def _require_few_frames(topology: Topology, job_set: JobSet, spell: Spelling) -> None:
    frames = _frames_in_a_step(topology, job_set)
    if frames <= _MOST_FRAMES_IN_A_STEP:
        return
    remedies = [f"use {Fidelity.FLOW.as_option(spell)}", "give a time limit at which to stop"]
    bursts = _asking_for_bursts(topology, spell)
    would_do = job_set.payload_per_step / AUTO_BYTES <= _MOST_FRAMES_IN_A_STEP
    if bursts and would_do and not _has_trace(job_set):
        remedies.insert(0, f"run it in bursts, {bursts}")
    raise ConfigError(
        f"one step of this job moves about {frames:,} frames or bursts, which would take hours; "
        f"{', or '.join(remedies)}{_scaling_a_trace(job_set)}"
    )


def _has_trace(job_set: JobSet) -> bool:
    return any(isinstance(job.program, TraceProgram) for job in job_set.jobs)


def _has_many_calls(job_set: JobSet) -> bool:
    return any(isinstance(job.program, TraceProgram | Llm) for job in job_set.jobs)


def _scaling_a_trace(job_set: JobSet) -> str:
    return ". The parameter size_scale shrinks a trace's sizes" if _has_trace(job_set) else ""


def _next_to_try(topology: Topology, job_set: JobSet, fidelity: Fidelity, spell: Spelling) -> str:
    """The end of an error. It is empty if no cheaper fidelity can run the job."""
    if job_set.runs_user_code:
        return ""
    cheaper = Fidelity.FLOW
    # Even in bursts, the thousands of calls of a trace or a model take far longer than a user expects.
    if fidelity.has_bytes and not _has_many_calls(job_set):
        try:
            _require_room(topology, job_set, Fidelity.TIMING, 0, spell)
            cheaper = Fidelity.TIMING
        except TooLarge:
            pass
    # Code was turned away above, so such a file is MSCCL's, which needs frames.
    if not cheaper.has_frames and any(job.program.source_file for job in job_set.jobs):
        return ""
    try:
        require_modelled(topology, cheaper, spell)
    except ConfigError:
        return ""
    bursts = _asking_for_bursts(topology, spell) if cheaper.has_frames else ""
    return f". For times without data, try {cheaper.as_option(spell)} {bursts}".rstrip()


def _asking_for_bursts(topology: Topology, spell: Spelling) -> str:
    """Empty if the fabric has them already."""
    if burst_in_force(topology) != 1:
        return ""
    name = spell("fidelity")
    if name.startswith("--"):
        return "--set transport.burst=auto"
    if name == "fidelity":
        return 'with set={"transport.burst": "auto"}'
    return "with 'set: {transport.burst: auto}'"
