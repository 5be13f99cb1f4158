"""Each job's own part of a result: its steps, its percentiles and its flows."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from fabriclab.core.management import DeviceSummary
from fabriclab.core.units import US
from fabriclab.nodes.jobs.spec import (
    FlowsProgram,
    Incast,
    Inference,
    Permutation,
    Program,
    Tenant,
    WorkloadProgram,
)
from fabriclab.orchestrator.run.descriptions import work_and_proof
from fabriclab.orchestrator.run.result import CallRecord, FlowRecord, JobRecord, RankRecord, percentiles


def steps_of(tenants: Sequence[Tenant], summaries: list[DeviceSummary]) -> list[tuple[int, int]]:
    """How long each step took its slowest rank, and when the last rank ended it."""
    names = {f"xpu{xpu}" for tenant in tenants for xpu in tenant.xpus}
    spans = [each.steps for each in summaries if each.name in names and each.steps]
    # A background job is stopped part way through a step, which only its quickest ranks have ended.
    join = zip if all(tenant.background for tenant in tenants) else itertools.zip_longest
    steps = ([span for span in step if span] for step in join(*spans))
    return [(max(end - start for start, end in step), max(end for _, end in step)) for step in steps if step]


def job_record(
    tenant: Tenant, key: int, ranks: list[RankRecord], ok: bool, summaries: list[DeviceSummary]
) -> JobRecord:
    program, steps = tenant.job.program, [duration for duration, _ in steps_of([tenant], summaries)]
    steps_us = [duration / US for duration in steps]
    record = JobRecord(
        name=tenant.name,
        work=work_and_proof(tenant.job)[0],
        ok=ok,
        background=tenant.background,
        xpus=[rank.device for rank in ranks],
        partition_key=key or None,
        time_us=max(rank.time_us for rank in ranks),
        steps_us=steps_us,
        **(percentiles(steps_us, 50, 95, 99) if steps else dict.fromkeys(("p50_us", "p95_us", "p99_us"))),
    )
    if isinstance(program, WorkloadProgram) and isinstance(work := program.work, Inference):
        record |= {"target_us": work.target / US, "late": sum(step > work.target for step in steps)}
    if tenant.job.runs_scripts:
        record |= _take_accounts(ranks)
    return record


def take_flow_records(program: Program, ranks: list[RankRecord]) -> list[FlowRecord]:
    """The ranks of these built-in jobs return their flows' times."""
    if isinstance(program, WorkloadProgram) and isinstance(work := program.work, Incast | Permutation):
        sent = [(step, rank.rank, *flow) for rank in ranks for step, flow in enumerate(rank.result or ())]
        for rank in ranks:
            rank["result"] = None
        return [
            FlowRecord(src=src, dst=dst, size=work.size, start_us=start / US, end_us=end / US)
            for _, src, dst, start, end in sorted(sent)
        ]
    if not isinstance(program, FlowsProgram):
        return []
    ends: dict[int, float] = {}
    for rank in ranks:
        ends |= {number: time / US for number, time in (rank.result or {}).items()}
        rank["result"] = None
    return [
        FlowRecord(
            src=flow.src, dst=flow.dst, size=flow.size, start_us=flow.start / US, end_us=ends.get(number)
        )
        for number, flow in enumerate(program.flows)
    ]


def _take_accounts(ranks: Sequence[RankRecord]) -> dict[str, Any]:
    """The fields of a script's job. Its ranks return their accounts, which are no result of the script's."""
    accounts = [rank.result for rank in ranks if rank.result]
    most: dict[tuple[tuple[int, ...], str], list[int]] = {}
    for rank in ranks:
        for group, name, *figures in rank.result["calls"] if rank.result else ():
            most[tuple(group), name] = list(map(max, figures, most.get((tuple(group), name), figures)))
        rank["result"] = None
    calls = [
        CallRecord(collective=name, group=list(group), calls=calls, bytes=size, time_us=time / US)
        for (group, name), (calls, size, time) in sorted(
            most.items(), key=lambda each: (-each[1][2], each[0])
        )
    ]
    by_step = zip(*(account["waiting"] for account in accounts), strict=False)
    return {"collectives": calls, "waiting": [statistics.fmean(shares) for shares in by_step]}
