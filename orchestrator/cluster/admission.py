"""Who may ask what, and whether a submitted job is what it claims to be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from fabriclab.core import values
from fabriclab.core.errors import ConfigError
from fabriclab.core.units import MAX_TIME
from fabriclab.nodes.collectives.choice import is_file
from fabriclab.nodes.jobs.spec import FlowsProgram, Job, SharedProgram, Stepped, WorkloadProgram
from fabriclab.orchestrator.cluster.messages import (
    Down,
    GetJob,
    GetLogs,
    GetObservation,
    GetStatus,
    GetTopology,
    Inject,
    Question,
    Submit,
)
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.jobs.load import load_jobs, read_job_file
from fabriclab.orchestrator.records.jobs import options_of, place_of
from fabriclab.orchestrator.run.job import build_on
from fabriclab.orchestrator.run.request import JobRequest, Spelling
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.runtime.keys import CLIENT_ROLES


def require_role(role: str, question: Question, cluster: Topology) -> None:
    needed, deed = (
        "operator",
        "inject faults" if isinstance(question, Inject) else "run or cancel jobs, or mend faults",
    )
    if isinstance(question, GetObservation | GetStatus | GetTopology | GetLogs | GetJob):
        needed = "viewer"
    elif isinstance(question, Down):
        needed, deed = "admin", "stop the cluster"
    elif isinstance(question, Submit) and (
        _runs_code(question.job) or _brings_code(question.topology, cluster)
    ):
        needed, deed = "admin", "run code"
    if CLIENT_ROLES.index(role) < CLIENT_ROLES.index(needed):
        raise ConfigError(f"the {role} key may not {deed}; that takes the {needed} key")


def _runs_code(job: Job) -> bool:
    programs = (each.job.program for each in job.tenants)
    return job.runs_user_code or any(isinstance(each, Stepped) and is_file(each.algo) for each in programs)


def _brings_code(topology: dict[str, Any], cluster: Topology) -> bool:
    """A controller that the cluster was brought up with is the admin's own."""
    transport, own = Document.of(topology, "topology").data.get("transport"), cluster.written["transport"]
    if not isinstance(transport, dict) or not is_file(str(transport.get("congestion")).strip()):
        return False
    return any(transport.get(key) != own.get(key) for key in ("congestion", "congestion_source"))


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

    def build(_: JobRequest, xpus: Sequence[int], spares: int, spell: Spelling) -> Job:
        job = next(jobs)
        if job.ranks != len(xpus) or isinstance(job.program, SharedProgram):
            raise ConfigError(f"{spell('xpus')}: expected one job, with an xPU for each of its ranks")
        return _checked_on(xpus, job, topology)

    source = read_job_file({"isolation": program.isolated, "jobs": entries}, "job")
    return load_jobs(source, topology, topology.wiring.xpus, build)


def _checked_on(xpus: Sequence[int], job: Job, topology: Topology) -> Job:
    program = job.program
    if job.runs_user_code:
        return job
    if isinstance(program, Stepped):
        params = _params_of(job) if isinstance(program, WorkloadProgram) else {}
        request = JobRequest(**options_of(job), params=params)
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


def require_same_wiring(topology: Topology, cluster: Topology) -> None:
    if not topology.wiring.is_same_as(cluster.wiring):
        raise ConfigError(
            "shape: a job cannot change the cluster's devices or cables; use --ranks, or bring up another"
        )
