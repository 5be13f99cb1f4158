"""Who may ask what, and whether a submitted job is what it claims to be.

A job is first resolved into what would really run, and no file is opened for that. `admit` then judges the
resolved job, so it does not matter by which key or detour a request came to have code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, whole_number
from fabriclab.core.units import MAX_TIME
from fabriclab.model.job import FlowsProgram, Job, SharedProgram, Stepped, WorkloadProgram
from fabriclab.model.job_options import JobOptions, as_job_options, is_python_file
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
from fabriclab.orchestrator.jobs.build import build_on
from fabriclab.orchestrator.jobs.load import load_jobs, read_job_file
from fabriclab.orchestrator.records.jobs import options_of, place_of
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import Topology, load_topology
from fabriclab.runtime.ipc.keys import CLIENT_ROLES


class NotAllowed(ConfigError):
    """The key's role is too low for what it asked."""


def require_role(role: str, question: Question) -> None:
    """For the kind of question. What a submitted job takes beyond that is up to `admit`."""
    if isinstance(question, GetObservation | GetStatus | GetTopology | GetLogs | GetJob):
        return
    if isinstance(question, Inject):
        _require(role, "operator", "inject faults")
    elif isinstance(question, Submit | Cancel | ClearFaults):
        _require(role, "operator", "run or cancel jobs, or mend faults")
    else:
        _require(role, "admin", "stop the cluster")


def _require(role: str, needed: str, deed: str) -> None:
    if CLIENT_ROLES.index(role) < CLIENT_ROLES.index(needed):
        raise NotAllowed(f"the {role} key may not {deed}; that takes the {needed} key")


def admit(role: str, submitted: Submit, cluster: Topology) -> tuple[Submit, Topology]:
    """Gives the request that is to be run in place of `submitted`, and its topology."""
    topology = _resolved_topology(submitted, cluster)
    job = checked_job(submitted.job, topology)
    absent = [each.algo for each in _stepped(job) if is_python_file(each.algo) and each.file is None]
    if topology.controller and not topology.controller.source:
        absent.append(topology.controller.path)
    # A controller that the cluster was brought up with is the admin's own.
    if job.runs_user_code or absent or topology.controller not in (None, cluster.controller):
        _require(role, "admin", "run code")
    if absent:
        raise ConfigError(
            f"{absent[0]:.200}: its text did not come with the job, and a cluster opens no file"
        )
    if not topology.wiring.is_same_as(cluster.wiring):
        raise ConfigError(
            "shape: a job cannot change the cluster's devices or cables; use --ranks, or bring up another"
        )
    Run(topology, job, RunOptions(seed=submitted.seed, workers=0, time_limit=submitted.time_limit), str)
    if submitted.drill:
        validate(Expect, Document.of(submitted.drill[1], "expect"))
    return replace(submitted, topology=topology.written, job=job, controller=topology.controller), topology


def _resolved_topology(submitted: Submit, cluster: Topology) -> Topology:
    topology = load_topology(Recorded(Document.of(submitted.topology, "topology"), submitted.controller))
    if (
        submitted.controller is None
        and topology.keys.transport.congestion == cluster.keys.transport.congestion
    ):
        topology.controller = cluster.controller
    topology.name = cluster.name
    return topology


def _stepped(job: Job) -> list[Stepped]:
    return [each.job.program for each in job.tenants if isinstance(each.job.program, Stepped)]


def checked_job(job: Job, topology: Topology) -> Job:
    """A built-in job is made again from its figures, since the client that checked them may not be ours."""
    if job.runs_scripts:
        raise ConfigError("a cluster cannot run a PyTorch script; use fabriclab torchrun or fabriclab drill")
    if isinstance(job.program, SharedProgram):
        return _checked_jobs(job.program, topology)
    whole_number(job.ranks, 1, topology.wiring.xpus - whole_number(job.spares, 0, topology.wiring.xpus - 1))
    return _checked_on(range(job.ranks), job, topology)


def _checked_jobs(program: SharedProgram, topology: Topology) -> Job:
    """As a job file, so that the xPUs and the reservations are admitted here too."""
    entries = [{"name": each.name, "spares": each.job.spares, **place_of(each)} for each in program.tenants]
    jobs = (each.job for each in program.tenants)

    def build(_: JobOptions, xpus: Sequence[int], spares: int, spell: Spelling) -> Job:
        job = next(jobs)
        if job.ranks != len(xpus) or isinstance(job.program, SharedProgram):
            raise ConfigError(f"{spell('xpus')}: expected one job, with an xPU for each of its ranks")
        return _checked_on(xpus, job, topology)

    source = read_job_file({"isolation": program.isolated, "jobs": entries}, "job")
    return load_jobs(source, topology, topology.wiring.xpus, build)


def _checked_on(xpus: Sequence[int], job: Job, topology: Topology) -> Job:
    program = job.program
    if job.runs_user_code or (isinstance(program, Stepped) and is_python_file(program.algo)):
        return job
    if isinstance(program, Stepped):
        params = _params_of(job) if isinstance(program, WorkloadProgram) else {}
        request = as_job_options({**options_of(job), "params": params})
        return build_on(topology, request, xpus, job.spares, str, may_be_endless=True)
    if not isinstance(program, FlowsProgram) or not 0 < len(program.flows) <= MAX_FLOWS:
        raise ConfigError(f"a job is a collective, a workload, a program, or 1 to {MAX_FLOWS:,} flows")
    for flow in program.flows:
        for figure, most in (
            (flow.src, job.ranks - 1),
            (flow.dst, job.ranks - 1),
            (flow.size, 2**50),
            (flow.start, MAX_TIME),
        ):
            whole_number(figure, 0, most)
    return Job(program, job.ranks, values.pack({}), job.spares)


def _params_of(job: Job) -> dict[str, Any]:
    try:
        return {str(key): value for key, value in values.unpack(job.params).items()}
    except (msgspec.DecodeError, TypeError, ValueError, AttributeError):
        raise ConfigError("the job's parameters are damaged; submit it again") from None
