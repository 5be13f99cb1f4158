"""The part of a job's record that says how an LLM's training step went."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import msgspec

from fabriclab.core.units import SECOND, US
from fabriclab.nodes.llm.account import account_of
from fabriclab.nodes.llm.operations import Parallelism, PassTimes
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.orchestrator.results.result import Counts, LlmRecord, RankRecord


def take_llm_record(job: Llm, ranks: Sequence[RankRecord], steps: Sequence[int]) -> LlmRecord | None:
    """Moves the passes' times out of the ranks' results. None unless every rank ran to its end."""
    kept = {rank.rank: rank.result for rank in ranks if rank.result}
    for rank in ranks:
        rank["result"] = None
    # At `flow`, one rank of each stage stands for them all.
    if len(kept) not in (len(ranks), job.layout.pp) or not steps or not all(rank.ok for rank in ranks):
        return None
    by_step = [
        {rank: [PassTimes(*each) for each in passes] for rank, passes in zip(kept, step, strict=True)}
        for step in zip(*kept.values(), strict=True)
    ]
    step_time = statistics.fmean(steps[-len(by_step) :])
    account = account_of(job.schedule, step_time, by_step)
    layout = job.layout
    sent = job.bytes_sent()
    needed = job.footprint.total
    return LlmRecord(
        model=job.model.name,
        parameters=job.model.parameters,
        layout=Counts(msgspec.to_builtins(layout), microbatches=layout.microbatches),
        tflops=job.tflops,
        step_us=step_time / US,
        tokens_per_s=layout.global_batch * layout.seq * SECOND / max(1, step_time),
        compute_us=account.computing / US,
        imbalance_us=account.imbalance / US,
        bubble_us=account.bubble / US,
        exposed_us=Counts({kind.key: account.exposed[kind] / US for kind in Parallelism}),
        paused_us=account.paused / US,
        bytes=Counts({kind.key: round(sent[kind]) for kind in Parallelism}),
        memory_bytes=needed,
        fits=None if job.xpu_memory is None else needed <= job.xpu_memory,
    )
