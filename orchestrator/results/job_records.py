"""Each job's own part of a result: its steps, its percentiles and its flows."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fabriclab.core.units import US
from fabriclab.model.management import DeviceSummary
from fabriclab.nodes.job import Job
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.orchestrator.results.llm_records import take_llm_record
from fabriclab.orchestrator.results.recovery import Pace
from fabriclab.orchestrator.results.result import CallRecord, FlowRecord, JobRecord, RankRecord, percentiles
from fabriclab.orchestrator.results.trace_record import take_trace_record


class Step(NamedTuple):
    # How long the step took its slowest rank.
    duration: int
    # When the last rank ended it.
    end: int


class _CallTotals(NamedTuple):
    """A rank's totals for one collective on one group."""

    calls: int
    size: int
    time: int


def steps_of(jobs: Sequence[Job], summaries: list[DeviceSummary]) -> list[Step]:
    names = {f"xpu{xpu}" for job in jobs for xpu in job.xpus}
    spans_by_rank = [each.steps for each in summaries if each.name in names and each.steps]
    if all(job.background and not job.program.marks_own_steps for job in jobs):
        # Every rank of a built-in job marks each step, so a rank that has marked none is still in the first.
        members = {f"xpu{xpu}" for job in jobs for xpu in job.members}
        if any(each.name in members and not each.steps for each in summaries):
            return []
    # A background job is stopped part way through a step, which only its quickest ranks have ended.
    by_step = zip if all(job.background for job in jobs) else itertools.zip_longest
    steps = []
    for spans_or_none in by_step(*spans_by_rank):
        if spans := [span for span in spans_or_none if span]:
            duration = max(end - start for start, end in spans)
            steps.append(Step(duration, end=max(end for _, end in spans)))
    return steps


def pace_of(job: Job, record: JobRecord, summaries: list[DeviceSummary]) -> Pace:
    waits_for_requests = job.program.latency_target is not None
    spans: list[tuple[int, int]] = []
    previous_end = 0
    for duration, end in steps_of([job], summaries):
        # A step is taken to start with the end of the one before, since a job can stall between the two.
        start = max(previous_end, end - duration) if waits_for_requests else previous_end
        previous_end = max(previous_end, end)
        spans.append((start, previous_end))
    return Pace(spans, end=round(record.time_us * US), has_failed=record.ok is False)


def was_checked(job: Job, returned: Collection[int], summaries: list[DeviceSummary]) -> bool:
    """Whether a job got as far as any result. `returned` are the ranks whose program ran to its end."""
    has_ended_a_step = bool(steps_of([job], summaries))
    return job.program.has_checked_anything(job.ranks, returned, has_ended_a_step)


def job_record(
    job: Job, ranks: list[RankRecord], summaries: list[DeviceSummary], *, ok: bool | None, partition_key: int
) -> JobRecord:
    steps = [step.duration for step in steps_of([job], summaries)]
    steps_us = [duration / US for duration in steps]
    record = JobRecord(
        name=job.name,
        work=job.program.describe(),
        ok=ok,
        background=job.background,
        xpus=[rank.device for rank in ranks],
        partition_key=partition_key or None,
        time_us=max(rank.time_us for rank in ranks),
        steps_us=steps_us,
        **(percentiles(steps_us, 50, 95, 99) if steps else dict.fromkeys(("p50_us", "p95_us", "p99_us"))),
    )
    target = job.program.latency_target
    if target is not None:
        record |= {"target_us": target / US, "late": len([step for step in steps if step > target])}
    if isinstance(job.program, TraceProgram):
        record["trace"] = take_trace_record(job.program.trace, ranks)
    if isinstance(job.program, Llm):
        record["llm"] = take_llm_record(job.program, ranks, steps)
    if job.runs_script:
        record |= _take_script_statistics(ranks)
        record["computing_is_free"] = job.program.has_free_computing
    return record


def take_flow_records(job: Job, ranks: list[RankRecord], summaries: list[DeviceSummary]) -> list[FlowRecord]:
    """Moves the flows' times out of the ranks' results, in which some built-in jobs return them."""
    names = {f"xpu{xpu}" for xpu in job.xpus}
    so_far = [each.flows for each in summaries if each.flows and each.name in names]
    flows = job.program.flow_times([rank.result for rank in ranks], so_far)
    if flows is None:
        return []
    for rank in ranks:
        rank["result"] = None
    return [
        FlowRecord(
            src=flow.src,
            dst=flow.dst,
            size=flow.size,
            start_us=flow.start / US,
            end_us=None if flow.end is None else flow.end / US,
            delivered=flow.delivered,
        )
        for flow in flows
    ]


def _take_script_statistics(ranks: Sequence[RankRecord]) -> dict[str, Any]:
    """Moves the statistics of a script's calls out of the ranks' results, into fields for its job."""
    accounts = [rank.result for rank in ranks if rank.result]
    for rank in ranks:
        rank["result"] = None
    # By group and collective, the largest of each total on any rank.
    largest: dict[tuple[tuple[int, ...], str], _CallTotals] = {}
    for account in accounts:
        for group, collective, *totals in account["calls"]:
            key = (tuple(group), collective)
            largest[key] = _CallTotals(*map(max, totals, largest.get(key, totals)))
    slowest_first = sorted(largest.items(), key=lambda item: (-item[1].time, item[0]))
    calls = [
        CallRecord(
            collective=collective,
            group=list(group),
            calls=most.calls,
            bytes=most.size,
            time_us=most.time / US,
        )
        for (group, collective), most in slowest_first
    ]
    by_step = zip(*(account["waiting"] for account in accounts), strict=False)
    return {"collectives": calls, "waiting": [statistics.fmean(shares) for shares in by_step]}
