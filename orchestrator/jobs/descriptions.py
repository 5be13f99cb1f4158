"""A job in a few words."""

from __future__ import annotations

from pathlib import Path

from fabriclab.core.units import format_size
from fabriclab.model.job import (
    CollectiveProgram,
    FlowsProgram,
    Incast,
    Inference,
    Job,
    Moe,
    Permutation,
    ScriptProgram,
    SharedProgram,
    Training,
    Work,
    WorkloadProgram,
)
from fabriclab.nodes.collectives.choice import REDUCING
from fabriclab.orchestrator.topology.loading.load import Topology


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def describe_job(job: Job, topology: Topology) -> str:
    ranks = sum(each.job.ranks for each in job.tenants)
    return f"{work_and_proof(job)[0]} on {count(ranks, 'xPU')} of {topology.name}"


def _describe_work(work: Work) -> str:
    if isinstance(work, Moe):
        tokens = f"{count(work.tokens, 'token')} of {work.hidden} {work.dtype}"
        return f"moe ({tokens}, top {work.top_k} of {count(work.experts, 'expert')})"
    size = format_size(work.size)
    if isinstance(work, Training):
        return f"training ({size} of {work.dtype} gradients)"
    if isinstance(work, Inference):
        return f"inference ({count(work.layers, 'layer')} of {size} {work.dtype})"
    if isinstance(work, Incast):
        return f"incast ({size} from {count(work.senders, 'rank')})"
    return f"permutation ({size} a rank)"


def work_and_proof(job: Job) -> tuple[str, str]:
    program = job.program
    if isinstance(program, SharedProgram):
        proof = "every result right"
        if job.runs_user_code:
            is_stopped = any(each.background for each in program.tenants)
            proof = "no rank failed" if is_stopped else "every rank returned"
        return count(len(program.tenants), "job"), proof
    if isinstance(program, CollectiveProgram):
        op = f" ({program.op})" if program.collective in REDUCING else ""
        work = f"{Path(program.algo).name} {program.collective}{op}"
        if program.collective == "barrier":
            return work, "every rank passed"
        proof = "every element right" if program.size else "every rank passed, with no element to check"
        return f"{work} of {format_size(program.size)} {program.dtype}", proof
    if isinstance(program, FlowsProgram):
        has_bytes = any(flow.size for flow in program.flows)
        proof = "every byte right" if has_bytes else "every flow ended, with no byte to check"
        return count(len(program.flows), "flow"), proof
    if isinstance(program, WorkloadProgram):
        has_elements = not isinstance(program.work, Incast | Permutation)
        return _describe_work(program.work), f"every {'element' if has_elements else 'byte'} right"
    if isinstance(program, ScriptProgram):
        return Path(program.name).name, "every rank exited with 0"
    return Path(job.file.path).name if job.file else "a program", "every rank returned"
