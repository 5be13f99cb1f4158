"""A run's outcome in a few lines for a person."""

from __future__ import annotations

import heapq
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence

from fabriclab.api.render.llm_summary import step_lines
from fabriclab.api.render.paths import telemetry_lines
from fabriclab.api.render.rollout import rollout_lines
from fabriclab.api.render.text import row
from fabriclab.api.render.torch_summary import account_lines
from fabriclab.api.render.trace_summary import trace_lines
from fabriclab.core.errors import Aborted, DataRace, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.core.units import US, format_rate, format_time
from fabriclab.core.wording import count
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.schedule import TIMES_MEAN_NOTHING, Schedule
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.nodes.job_kinds.workload import Workload
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.diagnosis import host_links
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.diagnosis.view import View
from fabriclab.orchestrator.jobs.descriptions import describe_run, proof_of
from fabriclab.orchestrator.results.races import race_lines
from fabriclab.orchestrator.results.result import EventRecord, JobRecord, RankRecord, Result, as_json, of_job
from fabriclab.orchestrator.results.tiers import Tiers
from fabriclab.orchestrator.results.ways import describe_detours, describe_networks
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.software import describe_software
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_note

_SHOWN = 8
_EVENTS_SHOWN = 16
_LINKS_SHOWN = 4
_WIDEST_VALUE = 90


def summary_lines(outcome: Outcome, topology: Topology, job_set: JobSet) -> Iterator[str]:
    result = outcome.result
    work = describe_run(job_set, topology)
    fidelity = Fidelity(result.fidelity)
    proof = proof_of(job_set, fidelity)
    if unchecked := [record.name for record in result.jobs if record.ok is None]:
        proof = "nothing was checked"
        if job_set.is_job_file:
            proof = f"no job failed, but nothing of {', '.join(unchecked)} was checked"
        if not fidelity.has_bytes:
            proof = f"{', '.join(unchecked)} ended nothing; {proof_of(job_set, fidelity)}"
    elif not _are_unended_flows_in_background(result):
        proof = f"stopped at the time limit; {proof}"
    elif fidelity.has_bytes and any(flow.end_us is None for flow in result.flows):
        proof += ", as far as the flows in the background got"
    lost = [place for place, rank in enumerate(result.ranks) if not rank.ok]
    if lost and fidelity.has_bytes:
        proof += f" but for the killed {_name(lost, result.ranks)}"
    if result.ok:
        yield row("ok" if any(record.ok for record in result.jobs) else "stopped", f"{work}: {proof}")
    else:
        causes = {
            rank: failure.kind for rank, failure in outcome.failures.items() if not failure.is_a(Aborted)
        }
        kinds = dict.fromkeys([DataRace.__name__, *causes.values()] if result.races else causes.values())
        yield row("FAILED", f"{work}: {', '.join(kinds)} on {_name(causes, result.ranks)}")
    where = (
        count(result.processes, "worker process", "worker processes") if result.processes else "this process"
    )
    yield row("time", f"{_time(result.time_us)} virtual; {result.wall_s:.1f} s wall, in {where}")
    if job_set.is_job_file:
        for job, record in zip(job_set.jobs, result.jobs, strict=True):
            yield from _job_lines(job, record)
    elif "late" in result.jobs[0]:
        yield row("requests", _describe_steps(result.jobs[0]))
    if result.races is not None:
        yield row("races", f"{len(result.races) or 'none'} found")
    yield from setup_lines(topology, result)
    if result.algorithms:
        yield row("software", describe_software(topology))
    steps = result.steps_us
    if any(job.program.has_free_computing for job in job_set.jobs):
        if steps and not job_set.is_job_file:
            yield row("steps", _describe_steps(result.jobs[0]))
    elif len(steps) > 1:
        yield row(
            "steps", f"{len(steps)}: median {_time(statistics.median(steps))}, slowest {_time(max(steps))}"
        )
    for job, record in zip(job_set.jobs, result.jobs, strict=True):
        if isinstance(job.program, ScriptProgram):
            yield from account_lines(job.program, record)
        if "trace" in record:
            yield from trace_lines(record.trace)
        if llm := record.get("llm"):
            yield from step_lines(llm, job.ranks, job.name if job_set.is_job_file else "")
    is_timed = result.time_us and job_set.schedule is Schedule.NATURAL
    if result.ok and is_timed and (bandwidth := _bandwidth(result, job_set)):
        yield row("bandwidth", bandwidth)
    if not _are_unended_flows_in_background(result):
        yield from _unended_flow_lines(result)
    if result.algorithms and not isinstance(job_set.lone_program, CollectiveProgram):
        yield row(
            "algorithms", "; ".join(f"{name}: {', '.join(used)}" for name, used in result.algorithms.items())
        )
    if result.counters:
        if fidelity.has_frames:
            yield from _wire_lines(result)
        if networks := describe_networks(outcome.observation):
            yield row("networks", networks)
        if detours := describe_detours(outcome.observation):
            yield row("detours", detours)
        if not fidelity.has_bytes:
            yield from _limit_lines(Tiers(outcome.observation))
    yield from telemetry_lines(outcome.observation)
    yield from timeline_lines(result)
    yield from rollout_lines(result)
    yield from _returned_lines(result)
    for finding in _findings(outcome)[:1]:
        yield from finding_lines(finding)
    if outcome.capture:
        yield row("capture", str(outcome.capture))
    yield row("seed", f"{result.seed}, digest {result.digest or 'unknown'}")


def _limit_lines(tiers: Tiers) -> Iterator[str]:
    if limit := tiers.describe_limit():
        yield row("limit", limit)
        links = heapq.nlargest(
            _LINKS_SHOWN, (link for tier in tiers.all for link in tier.links), lambda link: link.load
        )
        yield row("busiest", ", ".join(f"{link.direction} {link.load:.0%}" for link in links if link.load))


def _findings(outcome: Outcome) -> list[Finding]:
    """A slow host link is named even if the job succeeds, since no counter of the summary would show it."""
    if outcome.result.ok or all(each.is_a(DataRace) for each in outcome.failures.values()):
        return list(host_links.slow(View(outcome.observation)))
    return diagnose(outcome.observation)


def fidelity_lines(fidelity: str, caveats: list[str]) -> Iterator[str]:
    return (row("fidelity", f"{fidelity}: {caveat}") for caveat in caveats)


def setup_lines(topology: Topology, result: Result) -> Iterator[str]:
    """What nobody should have run unawares: a cheaper fidelity, a user's code in the NICs, and bursts."""
    yield from fidelity_lines(result.fidelity, result.caveats)
    if result.schedule == Schedule.HOSTILE:
        yield row("schedule", f"{result.schedule}: {TIMES_MEAN_NOTHING}")
    if not Fidelity(result.fidelity).has_frames:
        return
    if topology.controller:
        yield row("controller", topology.controller.path)
    if note := burst_note(topology):
        yield row("bursts", note)


def finding_lines(finding: Finding) -> Iterator[str]:
    yield row("finding", f"{finding.cause} at {finding.where}")
    yield row("evidence", finding.evidence)
    yield row("advice", finding.advice)


def _job_lines(job: Job, record: JobRecord) -> Iterator[str]:
    where = f"{record.work} on {count(len(record.xpus), 'xPU')}"
    if record.background:
        where += ", in the background"
    verdict = {True: "ok", False: "FAILED", None: "nothing checked"}[record.ok]
    yield row("job", f"{record.name}: {verdict} after {_time(record.time_us)}; {where}")
    if record.steps_us:
        yield row("  requests" if "late" in record else "  steps", _describe_steps(record))
    held = job.reservation
    reserved = (
        held.traffic_class and f"class {held.traffic_class}",
        held.priority is not None and f"priority {held.priority}",
        held.bandwidth and format_rate(held.bandwidth),
        held.reduce_slots and count(held.reduce_slots, "reduce slot"),
    )
    if any(reserved):
        yield row("  reserved", ", ".join(str(each) for each in reserved if each))


def _describe_steps(record: JobRecord) -> str:
    if not record.steps_us:
        return "none ended"
    if record.get("computing_is_free"):
        return f"{len(record.steps_us):,}; no step time, since computing is free without --compute-rate"
    times = ", ".join(f"{share} {_time(record[f'{share}_us'])}" for share in ("p50", "p95", "p99"))
    late = f"; {record.late:,} over the target of {_time(record.target_us)}" if "late" in record else ""
    return f"{len(record.steps_us):,}: {times}{late}"


def _name(places: Iterable[int], records: Sequence[RankRecord]) -> str:
    """'ranks 0-3', or with several jobs 'ranks 0-3 of train and rank 1 of serve'."""
    if not records:
        return name_ranks(places)
    by_job = itertools.groupby((records[place] for place in sorted(places)), of_job)
    return " and ".join(name_ranks(each.rank for each in ranks) + job for job, ranks in by_job) or "no rank"


def timeline_lines(result: Result) -> Iterator[str]:
    """Repeats of a fault are left out, and many events of one kind in a row share a line."""
    firsts: dict[tuple[object, ...], EventRecord] = {}
    for number, event in enumerate(result.timeline):
        firsts.setdefault((event.event, event.what if event.event in ("fault", "over") else number), event)
    runs = [list(alike) for _, alike in itertools.groupby(firsts.values(), lambda each: each.event)]
    for first, *more in runs[:_EVENTS_SHOWN]:
        others = f", and {len(more)} more until {_time(more[-1].time_us)}" if len(more) > 2 else ""
        for event in [first] if others else [first, *more]:
            yield row(event.event, f"{event.what} at {_time(event.time_us)}{others}")
    if left := len(result.timeline) - sum(map(len, runs[:_EVENTS_SHOWN])):
        yield row("...", f"{count(left, 'more event')}; --json has them all")


def _time(microseconds: float) -> str:
    return format_time(microseconds * US)


def _bandwidth(result: Result, job_set: JobSet) -> str | None:
    job = job_set.lone_job
    if job is None:
        return None
    program = job.program
    if isinstance(program, CollectiveProgram) and program.size and (busy := sum(result.steps_us)):
        rate = program.size * len(result.steps_us) / busy / 1000
        return f"{rate:.2f} GB/s algorithm, {rate * program.bus_factor(job.ranks):.2f} GB/s bus"
    if result.flows:
        span = result.time_us - min(flow.start_us for flow in result.flows)
        if span <= 0:
            return None
        total = format_rate(sum(flow.delivered for flow in result.flows) * 8e6 / span)
        if any(flow.end_us is None for flow in result.flows):
            return f"{total} in all"
        slowest = max((flow.end_us or 0) - flow.start_us for flow in result.flows)
        return f"{total} in all; the slowest flow took {_time(slowest)}"
    if isinstance(program, Workload) and (busy := sum(result.steps_us)):
        bits = 8 * (program.payload_per_rank(job.ranks) or 0) * len(result.steps_us)
        return f"{format_rate(bits * 1e6 / busy)} of payload for each xPU"
    return None


def _are_unended_flows_in_background(result: Result) -> bool:
    background = {job.name for job in result.jobs if job.background}
    return all(flow.get("job") in background for flow in result.flows if flow.end_us is None)


def _unended_flow_lines(result: Result) -> Iterator[str]:
    unended = [flow for flow in result.flows if flow.end_us is None]
    yield row("flows", f"{len(unended):,} of {len(result.flows):,} had not ended")
    for flow in unended[:_SHOWN]:
        ends = f"rank {flow.src} to {flow.dst}" + (f" of {flow.job}" if "job" in flow else "")
        yield row("  so far", f"{ends}: {flow.delivered:,} of {flow.size:,} bytes")
    if len(unended) > _SHOWN:
        yield row("  ...", f"{len(unended) - _SHOWN:,} more; --json has them all")


def _wire_lines(result: Result) -> Iterator[str]:
    counters = result.counters
    harms = {
        "lost": counters.lost,
        "above a link's MTU": counters.giants,
        "corrupted": counters.corrupted,
        "duplicated": counters.duplicated,
        "reordered": counters.reordered,
        "dropped at full queues": counters.congestion_drops,
        "trimmed": counters.trimmed,
        "marked": counters.marked,
        "replayed by links": counters.link_replays,
        "pauses": counters.pauses,
        "refused for their partition key": counters.partition_refusals,
    }
    harm = ", ".join(f"{number:,} {what}" for what, number in harms.items() if number) or "none lost"
    yield row(
        "frames", f"{count(counters.frame_hops, 'hop')}; {harm}; {counters.retransmitted:,} retransmitted"
    )


def _returned_lines(result: Result) -> Iterator[str]:
    ranks_by_value: dict[str, list[int]] = {}
    for place, rank in enumerate(result.ranks):
        if rank.result is not None:
            ranks_by_value.setdefault(json.dumps(as_json(rank.result), ensure_ascii=False), []).append(place)
    for text, ranks in list(ranks_by_value.items())[:_SHOWN]:
        shown = text if len(text) <= _WIDEST_VALUE else f"{text[:_WIDEST_VALUE]} ... (--json has it all)"
        yield row("returned", f"{_name(ranks, result.ranks)}: {shown}")
    if len(ranks_by_value) > _SHOWN:
        yield row("returned", f"{len(ranks_by_value) - _SHOWN} more values; --json has them all")


def failure_lines(outcome: Outcome) -> Iterator[str]:
    """The races come first and in full, in place of the short errors that they give their ranks."""
    races = outcome.result.races or []
    yield from race_lines(races)
    others = {rank: each for rank, each in outcome.failures.items() if not (races and each.is_a(DataRace))}
    yield from error_lines(others, outcome.result.ranks)


def error_lines(failures: dict[int, Failure], records: Sequence[RankRecord] = ()) -> Iterator[str]:
    """Each different error once, causes first."""
    alike: dict[Failure, list[int]] = {}
    for rank, failure in sorted(failures.items(), key=lambda item: item[1].is_a(Aborted)):
        alike.setdefault(failure, []).append(rank)
    for failure, ranks in list(alike.items())[:_SHOWN]:
        yield f"{_name(ranks, records)}: {failure.kind}: {failure.message}"
        yield from (f"    {line}" for line in failure.traceback.splitlines())
    if len(alike) > _SHOWN:
        yield f"{len(alike) - _SHOWN} more errors; --json has them all"
