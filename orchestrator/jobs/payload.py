"""How much a built-in job moves, for rates and for the memory that it needs."""

from __future__ import annotations

from fabriclab.model.job import (
    CollectiveProgram,
    FlowsProgram,
    Incast,
    Inference,
    Job,
    Moe,
    WorkloadProgram,
)
from fabriclab.numerics.dtypes import item_size


def payload_per_rank(job: Job) -> float | None:
    """The bytes that a rank hands over in one step, on average. None where only a program knows."""
    program = job.program
    if isinstance(program, CollectiveProgram):
        return program.size
    if isinstance(program, FlowsProgram):
        return sum(flow.size for flow in program.flows) / job.ranks
    if not isinstance(program, WorkloadProgram):
        return None
    work = program.work
    if isinstance(work, Moe):
        # A copy for each expert, out and back.
        return 2 * work.tokens * work.top_k * work.hidden * item_size(work.dtype)
    if isinstance(work, Incast):
        return work.size * work.senders / job.ranks
    return work.size * (work.layers if isinstance(work, Inference) else 1)
