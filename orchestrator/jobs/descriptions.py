"""A run's jobs in a few words."""

from __future__ import annotations

from fabriclab.core.wording import count
from fabriclab.model.fidelity import NOT_VERIFIED, Fidelity
from fabriclab.model.nccl import Library
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.topology.loading.load import Topology


def describe_run(job_set: JobSet, topology: Topology) -> str:
    ranks = sum(job.ranks for job in job_set.jobs)
    library = topology.keys.library
    with_library = "" if library is Library.NONE else f" with library {library}"
    return f"{describe_work(job_set)} on {count(ranks, 'xPU')} of {topology.name}{with_library}"


def describe_work(job_set: JobSet) -> str:
    program = job_set.lone_program
    return program.describe() if program else count(len(job_set.jobs), "job")


def proof_of(job_set: JobSet, fidelity: Fidelity) -> str:
    """What a run that succeeds has shown."""
    if not fidelity.has_bytes:
        return f"ran at fidelity {fidelity}, and {NOT_VERIFIED}"
    if program := job_set.lone_program:
        return program.proof()
    if not job_set.runs_user_code:
        return "every result right"
    # A job in the background is stopped, and so does not return.
    has_background = any(job.background for job in job_set.jobs)
    return "no rank failed" if has_background else "every rank returned"
