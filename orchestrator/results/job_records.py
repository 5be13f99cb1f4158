"""Each job's own part of a result: its steps, its percentiles and its flows."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Collection, Sequence
from typing import Any

from fabriclab.core.units import US
from fabriclab.model.job import (
    FlowsProgram,
    Incast,
    Inference,
    Permutation,
    Program,
    Tenant,
    WorkloadProgram,
)
from fabriclab.model.management import DeviceSummary
from fabriclab.orchestrator.jobs.descriptions import work_and_proof
from fabriclab.orchestrator.results.recovery import Pace
from fabriclab.orchestrator.results.result import CallRecord, FlowRecord, JobRecord, RankRecord, percentiles


def steps_of(tenants: Sequence[Tenant], summaries: list[DeviceSummary]) -> list[tuple[int, int]]:
    """How long each step took its slowest rank, and when the last rank ended it."""
    names = {f"xpu{xpu}" for tenant in tenants for xpu in tenant.xpus}
    spans = [each.steps for each in summaries if each.name in names and each.steps]
    if all(tenant.background and not tenant.job.marks_own_steps for tenant in tenants):
        # Every rank of a built-in job marks each step, so a rank that has marked none is still in the first.
        members = {f"xpu{xpu}" for tenant in tenants for xpu in tenant.members}
        if any(each.name in members and not each.steps for each in summaries):
            return []
    # A background job is stopped part way through a step, which only its quickest ranks have ended.
    join = zip if all(tenant.background for tenant in tenants) else itertools.zip_longest
    steps = ([span for span in step if span] for step in join(*spans))
    return [(max(end - start for start, end in step), max(end for _, end in step)) for step in steps if step]


def pace_of(tenant: Tenant, record: JobRecord, summaries: list[DeviceSummary]) -> Pace:
    program = tenant.job.program
    waits_for_requests = isinstance(program, WorkloadProgram) and isinstance(program.work, Inference)
    spans: list[tuple[int, int]] = []
    previous_end = 0
    for duration, end in steps_of([tenant], summaries):
        # A step is taken to start with the end of the one before, since a job can stall between the two.
        start = max(previous_end, end - duration) if waits_for_requests else previous_end
        previous_end = max(previous_end, end)
        spans.append((start, previous_end))
    return Pace(spans, end=round(record.time_us * US), has_failed=record.ok is False)


def was_checked(tenant: Tenant, returned: Collection[int], summaries: list[DeviceSummary]) -> bool:
    """Whether a job got as far as any result. `returned` are the ranks whose program ran to its end."""
    program = tenant.job.program
    if isinstance(program, FlowsProgram):
        return any(flow.dst in returned for flow in program.flows)
    return len(returned) == tenant.job.ranks or bool(steps_of([tenant], summaries))


def job_record(
    tenant: Tenant, key: int, ranks: list[RankRecord], ok: bool | None, summaries: list[DeviceSummary]
) -> JobRecord:
    program = tenant.job.program
    steps = [duration for duration, _ in steps_of([tenant], summaries)]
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
