"""Who may ask what, and whether a submitted job is what it claims to be."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from fabriclab.core import values
from fabriclab.core.errors import ConfigError
from fabriclab.core.units import MAX_TIME
from fabriclab.nodes.collectives.choice import is_file
from fabriclab.nodes.jobs.spec import FlowsProgram, Job, Stepped, WorkloadProgram
from fabriclab.orchestrator.cluster.messages import (
    Down,
    GetJob,
    GetLogs,
    GetStatus,
    GetTopology,
    Inject,
    Question,
    Submit,
)
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.records.jobs import options_of
from fabriclab.orchestrator.run.job import JobRequest, build_job
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.runtime.keys import CLIENT_ROLES


def require_role(role: str, question: Question, cluster: Topology) -> None:
    needed, deed = (
        "operator",
        "inject faults" if isinstance(question, Inject) else "run or cancel jobs, or mend faults",
    )
    if isinstance(question, GetStatus | GetTopology | GetLogs | GetJob):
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
    program = job.program
    return job.runs_user_code or (isinstance(program, Stepped) and is_file(program.algo))


def _brings_code(topology: dict[str, Any], cluster: Topology) -> bool:
    """A controller that the cluster was brought up with is the admin's own."""
    transport, own = Document.of(topology, "topology").data.get("transport"), cluster.written["transport"]
    if not isinstance(transport, dict) or not is_file(str(transport.get("congestion")).strip()):
        return False
    return any(transport.get(key) != own.get(key) for key in ("congestion", "congestion_source"))


def checked_job(job: Job, topology: Topology) -> Job:
    """A built-in job is made again from its figures, since the client that checked them may not be ours."""
    program = job.program
    whole_number(job.ranks, 1, topology.wiring.xpus - whole_number(job.spares, 0, topology.wiring.xpus - 1))
    if job.runs_user_code:
        return job
    request = JobRequest(ranks=job.ranks, spares=job.spares)
    if isinstance(program, Stepped):
        if isinstance(program, WorkloadProgram):
            request.params = _params_of(job)
        return build_job(replace(request, **options_of(job)), topology, str, may_be_endless=True)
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
    return Job(program, job.ranks, build_job(request, topology, str).params, job.spares)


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
