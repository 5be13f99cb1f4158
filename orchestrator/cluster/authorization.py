"""Who may ask what, and whether a submitted job is what it claims to be.

A job is first resolved into what would really run, and no file is opened for that. `admit` then judges the
resolved job, so it does not matter by which key or detour a request came to have code.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import as_job_options, is_algorithm_file
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.job_kinds.base import Program, SteppedProgram
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.nodes.job_kinds.workload import Workload
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.messages import (
    Cancel,
    ClearFaults,
    GetJob,
    GetLogs,
    GetObservation,
    GetStatus,
    GetTopology,
    Inject,
    Question,
    Submit,
)
from fabriclab.orchestrator.experiments.drill.schema import Expect
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.jobs.build import build_job
from fabriclab.orchestrator.jobs.job_file import load_jobs, read_job_file
from fabriclab.orchestrator.jobs.models import key_of_config
from fabriclab.orchestrator.records.jobs import place_of
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import Topology, load_topology
from fabriclab.runtime.ipc.keys import CLIENT_ROLES


class NotAllowed(ConfigError):
    """The key's role is too low for what it asked."""


def require_role(role: str, question: Question) -> None:
    """Checks the role against the kind of question. `admit` checks what a submitted job takes beyond that."""
    if isinstance(question, GetObservation | GetStatus | GetTopology | GetLogs | GetJob):
        return
    if isinstance(question, Inject):
        _require(role, "operator", "inject faults")
    elif isinstance(question, Submit | Cancel | ClearFaults):
        _require(role, "operator", "run or cancel jobs, or mend faults")
    else:
        _require(role, "admin", "stop the cluster")


def _require(role: str, needed: str, action: str) -> None:
    if CLIENT_ROLES.index(role) < CLIENT_ROLES.index(needed):
        raise NotAllowed(f"the {role} key may not {action}; that takes the {needed} key")


def admit(role: str, submitted: Submit, cluster: Topology) -> tuple[Submit, Topology]:
    """Gives the request that is to be run in place of `submitted`, and its topology."""
    topology = _resolved_topology(submitted, cluster)
    job_set = checked_jobs(submitted.job_set, topology)
    absent = [path for job in job_set.jobs if (path := _absent_algorithm(job.program))]
    if topology.controller and not topology.controller.source:
        absent.append(topology.controller.path)
    # A controller that the cluster was brought up with is the admin's own.
    if job_set.runs_user_code or absent or topology.controller not in (None, cluster.controller):
        _require(role, "admin", "run code")
    if absent:
        raise ConfigError(
            f"{absent[0]:.200}: its text did not come with the job, and a cluster opens no file"
        )
    if not topology.wiring.is_same_as(cluster.wiring):
        raise ConfigError(
            "shape: a job cannot change the cluster's devices or cables; use --ranks, or bring up another"
        )
    if topology.keys.firmware.trusted_keys != cluster.keys.firmware.trusted_keys:
        raise ConfigError("firmware.trusted_keys: a job cannot change whom the cluster trusts; leave it out")
    # Making a `Run` checks all its input, and launches nothing.
    options = RunOptions(seed=submitted.seed, workers=0, time_limit=submitted.time_limit)
    Run(topology, job_set, options, spell=str)
    if submitted.drill:
        _, expect = submitted.drill
        validate(Expect, Document.of(expect, "expect"))
    admitted = replace(submitted, topology=topology.written, job_set=job_set, controller=topology.controller)
    return admitted, topology


def _resolved_topology(submitted: Submit, cluster: Topology) -> Topology:
    recorded = Recorded(Document.of(submitted.topology, "topology"), submitted.controller)
    topology = load_topology(recorded, name=cluster.name)
    # A client need not send the text of the controller that the cluster was brought up with.
    names_the_same = topology.keys.transport.congestion == cluster.keys.transport.congestion
    if submitted.controller is None and names_the_same:
        return dataclasses.replace(topology, controller=cluster.controller)
    return topology


def _absent_algorithm(program: Program) -> str | None:
    """The path of an algorithm's file that the job names, but has not brought."""
    if isinstance(program, SteppedProgram) and is_algorithm_file(program.algo) and program.file is None:
        return program.algo
    return None


def checked_jobs(job_set: JobSet, topology: Topology) -> JobSet:
    """A built-in job is made again from its options, since the client that checked them may not be ours.

    An MSCCL file is data, so its job is one of those, and the text that came with it is checked again.
    """
    if job_set.runs_scripts:
        raise ConfigError("a cluster cannot run a PyTorch script; use fabriclab torchrun or fabriclab drill")
    if job_set.checks_races:
        raise ConfigError(
            "races: the checker needs all ranks in one process, not a cluster; use run or drill"
        )
    if job_set.fidelity is not Fidelity.FULL:
        raise ConfigError(f"fidelity: a cluster runs only {Fidelity.FULL}; use run or drill")
    if job_set.is_job_file:
        return _checked_job_file(job_set, topology)
    if len(job_set.jobs) != 1:
        raise ConfigError("expected one job, or the jobs of a job file")
    (job,) = job_set.jobs
    spares = whole_number(job.spares, 0, topology.wiring.xpus - 1)
    ranks = whole_number(job.ranks, 1, topology.wiring.xpus - spares)
    placed = JobSet.of_one(job.program, ranks=ranks, spares=spares, params=job.params)
    if job_set != JobSet([replace(placed.jobs[0], **job.race_options())]):
        raise ConfigError("only the jobs of a job file have a name, a reservation or xPUs of their choice")
    return JobSet([_checked(job, topology)])


def _checked_job_file(job_set: JobSet, topology: Topology) -> JobSet:
    """It is loaded as a job file again, so that the xPUs and the reservations are admitted here too."""
    entries = [{"name": job.name, "spares": job.spares, **place_of(job)} for job in job_set.jobs]
    jobs = iter(job_set.jobs)
    source = read_job_file({"isolation": job_set.isolated, "jobs": entries}, "job")
    return load_jobs(source, topology, topology.wiring.xpus, lambda *_: _checked(next(jobs), topology))


def _checked(job: Job, topology: Topology) -> Job:
    """The job's xPUs have been checked. One with code is left as it is, for `admit` to judge."""
    program = job.program
    if program.runs_user_code or _absent_algorithm(program):
        return job
    if isinstance(program, SteppedProgram):
        options = as_job_options(program.options() | job.race_options())
        if isinstance(program, Workload):
            options["params"] = _params_of(job)
        if key_of_config(options):
            raise ConfigError("model: its shape did not come with the job, and a cluster opens no file")
        return build_job(topology, options, job.xpus, job.spares, str, may_be_endless=True)
    if not isinstance(program, FlowsProgram) or not 0 < len(program.flows) <= MAX_FLOWS:
        raise ConfigError(f"a job is a collective, a workload, a program, or 1 to {MAX_FLOWS:,} flows")
    program.require_in_range(job.ranks)
    return replace(job, params=values.pack({}))


def _params_of(job: Job) -> dict[str, Any]:
    try:
        return {str(key): value for key, value in values.unpack(job.params).items()}
    except (msgspec.DecodeError, TypeError, ValueError, AttributeError):
        raise ConfigError("the job's parameters are damaged; submit it again") from None
