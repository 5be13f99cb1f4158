"""A job in a few words."""

from __future__ import annotations

from pathlib import Path

from fabriclab.core.units import format_size
from fabriclab.nodes.collectives.choice import REDUCING
from fabriclab.nodes.jobs.spec import CollectiveProgram, FlowsProgram, Job
from fabriclab.orchestrator.topology.load import Topology


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def describe_job(job: Job, topology: Topology) -> str:
    return f"{work_and_proof(job)[0]} on {count(job.ranks, 'xPU')} of {topology.name}"


def work_and_proof(job: Job) -> tuple[str, str]:
    program = job.program
    if isinstance(program, CollectiveProgram):
        op = f" ({program.op})" if program.collective in REDUCING else ""
        work = f"{Path(program.algo).name} {program.collective}{op}"
        if program.collective == "barrier":
            return work, "every rank passed"
        return f"{work} of {format_size(program.size)} {program.dtype}", "every element right"
    if isinstance(program, FlowsProgram):
        return count(len(program.flows), "flow"), "every byte right"
    return Path(job.file.path).name if job.file else "a program", "every rank returned"
