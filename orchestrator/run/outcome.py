"""Puts a finished run's pieces together: the result, its digest, and the error that comes first."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fabriclab.core.errors import Aborted, DataRace, Deadlock
from fabriclab.core.failure import Failure
from fabriclab.core.units import US, format_time
from fabriclab.core.wording import count
from fabriclab.model.counters import COUNTED_BY_FLOWS, total
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import DeviceSummary, RankEnded
from fabriclab.model.races import Findings
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.script.checksums import CallChecksums
from fabriclab.numerics import values
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.jobs.script_runs import crossed_nothing, split_off_checksums, trained_nothing
from fabriclab.orchestrator.results.job_records import (
    job_record,
    pace_of,
    steps_of,
    take_flow_records,
    was_checked,
)
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.results.races import headline, race_error, race_record
from fabriclab.orchestrator.results.recovery import recoveries_from
from fabriclab.orchestrator.results.result import (
    VERSION,
    Counts,
    ErrorRecord,
    FlowRecord,
    RankRecord,
    Result,
    of_job,
)
from fabriclab.orchestrator.run.coordinator import Coordinator
from fabriclab.orchestrator.run.fault_log import (
    fault_records,
    idle_drains,
    struck_in,
    timeline_records,
    unnoticed_faults,
)
from fabriclab.orchestrator.run.modelled import caveats_of
from fabriclab.orchestrator.run.observe import observe
from fabriclab.orchestrator.run.rollout_log import rollout_records
from fabriclab.orchestrator.topology.analysis.unused import unused_controller
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.bursts import burst_in_force
from fabriclab.runtime.protocol import LogLine


@dataclass(kw_only=True)
class Outcome:
    """A run's result, with all else that drills, run folders and clusters need to know of it."""

    result: Result
    # By index in the result's ranks. Killed ranks that a shrink has left out do not count as failures.
    failures: dict[int, Failure]
    # For each fault that fired, how long the job took to recover; None if it did not.
    recoveries: list[int | None]
    # A device has a summary for each of its lives, so those that were killed are included.
    devices: list[DeviceSummary]
    # What devices still held once the fabric was quiet.
    leaks: list[str]
    deaths: list[Death]
    logs: list[LogLine]
    observation: Observation
    # The cables and devices that faults struck, by name.
    struck: list[str]
    # The longest that connections tried without getting data through, in multiples of `transport.give_up`.
    standstill: float = 0
    # The jobs whose script made an optimiser and never stepped it.
    untrained: list[str] = field(default_factory=list)
    # By the name of each script whose ranks all ended well, the calls of each rank.
    script_calls: dict[str, list[list[CallChecksums]]] = field(default_factory=dict)
    capture: Path | None = None
    # Those that the race checker has judged.
    remote_accesses: int = 0
    # What the programs raised, where they ran in this process.
    originals: dict[int, BaseException] = field(default_factory=dict)

    def _first_failed_rank(self) -> int:
        """The lowest rank that failed by itself, and not because it was killed or another failed."""
        records = self.result.ranks
        return min(
            self.failures,
            key=lambda rank: (self.failures[rank].is_a(Aborted), "killed" in records[rank], rank),
        )

    def first_failure(self) -> Failure | None:
        """A race comes first, since it is the likely cause of whatever else went wrong."""
        if self.result.races:
            return Failure.of(DataRace(headline(self.result.races[0])))
        return self.failures[self._first_failed_rank()] if self.failures else None

    def first_error(self) -> BaseException | None:
        error = self._first_error_of_a_rank()
        if not self.result.races or (error is not None and _is_for_the_caller(error)):
            return error
        race = race_error(self.result.races)
        race.__cause__ = None if isinstance(error, DataRace) else error
        return race

    def _first_error_of_a_rank(self) -> BaseException | None:
        if not self.failures:
            return None
        rank = self._first_failed_rank()
        failure = self.failures[rank]
        original = self.originals.get(rank)
        if original is not None and _is_for_the_caller(original):
            return original
        error = failure.exception()
        record = self.result.ranks[rank]
        where = f"on rank {record.rank}{of_job(record)}, with seed {self.result.seed}"
        if original is not None:
            # With the program's own frames, a post-mortem debugger opens inside it.
            error.add_note(where)
            group = original if isinstance(original, BaseExceptionGroup) else None
            error.__cause__ = original.__cause__ or group
            return error.with_traceback(original.__traceback__)
        error.add_note(f"{where}\n{failure.traceback}".rstrip())
        return error


def _is_for_the_caller(error: BaseException) -> bool:
    """Quitting a debugger, and pytest's `skip`, `fail` and `exit`, mean something only as themselves."""
    kind = type(error)
    return kind.__module__ in ("bdb", "_pytest.outcomes") or kind.__name__ in ("Skipped", "Failed")


def conclude(
    coordinator: Coordinator,
    topology: Topology,
    job_set: JobSet,
    *,
    seed: int,
    processes: int,
    wall_seconds: float,
) -> Outcome:
    control_plane = coordinator.control_plane
    rank_table = control_plane.rank_table
    fidelity = control_plane.plan.fidelity
    ends = [rank_table.ended[xpu] for xpu in rank_table.last_holders()]
    living = sorted(coordinator.summaries or [], key=lambda summary: summary.name)
    summaries = []
    if coordinator.summaries is not None:
        # The sort is stable, so the lives of one device stay in order.
        summaries = sorted(control_plane.devices.final_summaries + living, key=lambda each: each.name)
    time = max(end.time for end in ends if end.address not in rank_table.background)
    steps = steps_of([each for each in job_set.jobs if not each.background], summaries)
    ranks = [
        _rank_record(rank_table.rank_of[end.address], end, killed=end.address in rank_table.killed)
        for end in ends
    ]
    failures = {
        place: end.failure
        for place, end in enumerate(ends)
        if end.failure and end.address not in rank_table.excused
    }
    faults, warnings, firings = fault_records(control_plane, topology, time)
    rollouts, of_rollouts = rollout_records(control_plane, time)
    warnings += of_rollouts
    if not failures:
        warnings += unused_controller(topology, summaries)
        warnings += unnoticed_faults(topology, job_set, faults)
        warnings += idle_drains(control_plane, faults, time)
    jobs = []
    flows = []
    untrained = []
    script_calls = {}
    for job, places in zip(job_set.jobs, rank_table.places, strict=True):
        own_ranks = ranks[places.start : places.stop]
        own_ends = ends[places.start : places.stop]
        returned = {rank for rank, end in enumerate(own_ends) if end.address not in rank_table.stopped}
        ok: bool | None = failures.keys().isdisjoint(places)
        if ok and (job.background or coordinator.cancelled) and not was_checked(job, returned, summaries):
            ok = None
            warnings.append(_unchecked_warning(job, time))
        own_flows = take_flow_records(job, own_ranks, summaries)
        unended = [flow for flow in own_flows if flow.end_us is None]
        if ok and unended and coordinator.has_cut_flows_short and not job.background:
            warnings += _silent_flow_warnings(unended, time)
            if not any(flow.delivered or flow.end_us is not None for flow in own_flows):
                ok = None
        if ok and crossed_nothing(job, own_ends):
            ok = None
            warnings.append(f"nothing of '{job.name}' crossed the fabric: none of its ranks called another")
        if job.runs_script:
            ends[places.start : places.stop], calls = split_off_checksums(own_ends)
            if calls and fidelity.has_bytes:
                script_calls[job.name] = calls
        if trained_nothing(job, own_ends):
            untrained.append(job.name)
        partition_key = control_plane.tenancy.key(job.xpus[0])
        jobs.append(job_record(job, own_ranks, summaries, ok=ok, partition_key=partition_key))
        if trace := jobs[-1].get("trace"):
            warnings += [f"{trace.name}: {warning}" for warning in trace.warnings]
        warnings += job.warnings()
        flows += own_flows
        if job_set.is_job_file:
            for record in (*own_ranks, *own_flows):
                record["job"] = job.name
    paces = [
        pace_of(job, record, summaries)
        for job, record in zip(job_set.jobs, jobs, strict=True)
        if firings and not job.background
    ]
    events = [event for event in control_plane.control_queue.timeline if event.time <= time]
    recovered = recoveries_from(firings, events, paces, [step.end for step in steps])
    step_ends = {end for pace in paces for _, end in pace.steps}
    result = Result(
        version=VERSION,
        ok=not failures,
        seed=seed,
        digest=None if coordinator.summaries is None else _digest(living, ends),
        time_us=time / US,
        wall_s=round(wall_seconds, 3),
        processes=processes,
        steps_us=[step.duration / US for step in steps],
        ranks=ranks,
        jobs=jobs,
        flows=flows,
        faults=faults,
        rollouts=rollouts,
        counters=_totals(summaries, fidelity),
        algorithms=_algorithms(summaries),
        timeline=timeline_records(events, recovered, step_ends),
        warnings=warnings,
        fidelity=fidelity.value,
        caveats=caveats_of(topology, fidelity, has_scripts=job_set.runs_scripts),
        burst=burst_in_force(topology) if fidelity.has_frames else 1,
        library=topology.keys.library.value,
        schedule=job_set.schedule.value,
        races=None,
    )
    return Outcome(
        result=result,
        failures=failures,
        recoveries=[None if each.ended is None else each.ended - each.fired for each in recovered],
        devices=summaries,
        leaks=_leaks(living) if coordinator.drained else [],
        deaths=control_plane.crash_log.log,
        logs=sorted(control_plane.clock.logs, key=_time_and_device),
        observation=observe(
            control_plane, living, time, is_deadlocked=any(each.is_a(Deadlock) for each in failures.values())
        ),
        struck=struck_in(control_plane),
        standstill=coordinator.standstill.longest,
        untrained=untrained,
        script_calls=script_calls,
    )


def add_races(outcome: Outcome, job_set: JobSet, findings: dict[str, Findings], command: str | None) -> None:
    """A race fails its job, and the rank of its second access unless that has failed by itself."""
    result = outcome.result
    races = result["races"] = []
    first_place = 0
    for job, job_result in zip(job_set.jobs, result.jobs, strict=True):
        found = findings.get(job.name) or Findings()
        result.warnings.extend(found.warnings)
        outcome.remote_accesses += found.remote_accesses
        name = job.name if job_set.is_job_file else None
        for race in found.races:
            races.append(race_record(race, seed=result.seed, job=name, command=command))
            result["ok"] = job_result["ok"] = False
            place = first_place + race.second.rank
            if place not in outcome.failures:
                failure = outcome.failures[place] = Failure.of(DataRace(headline(races[-1])))
                error = ErrorRecord(type=failure.kind, message=failure.message)
                result.ranks[place].update(ok=False, error=error)
        first_place += job.ranks


def _leaks(summaries: list[DeviceSummary]) -> list[str]:
    return [
        f"{summary.name} holds {number} {what}"
        for summary in summaries
        for what, number in summary.held.items()
        if number
    ]


def _time_and_device(line: LogLine) -> tuple[int, str]:
    return line[:2]


def _unchecked_warning(job: Job, time: int) -> str:
    if not job.background:
        return f"nothing of '{job.name}' was checked: it was cancelled before it had ended a step"
    return (
        f"nothing of the background job '{job.name}' was checked: it was stopped at {format_time(time)}, "
        "before it had ended a step or a flow; make it smaller, or the other jobs longer"
    )


def _silent_flow_warnings(unended: list[FlowRecord], time: int) -> list[str]:
    silent = [flow for flow in unended if not flow.delivered]
    if not silent:
        return []
    return [
        f"{count(len(silent), 'flow')} had delivered nothing at the time limit of {format_time(time)}, "
        f"the first from rank {silent[0].src} to {silent[0].dst}"
    ]


def _rank_record(rank: int, end: RankEnded, *, killed: bool) -> RankRecord:
    error = None
    if failure := end.failure:
        details = {"ranks": list(failure.ranks), "traceback": failure.traceback}
        error = ErrorRecord(type=failure.kind, message=failure.message)
        error |= {key: value for key, value in details.items() if value}
    record = RankRecord(
        rank=rank,
        device=f"xpu{end.address}",
        ok=error is None,
        time_us=end.time / US,
        result=values.unpack(end.value),
        error=error,
    )
    if killed:
        record["killed"] = True
    return record


def _algorithms(summaries: list[DeviceSummary]) -> dict[str, list[str]]:
    used: dict[str, list[str]] = {}
    for collective, algorithm in sorted({pair for summary in summaries for pair in summary.algorithms}):
        used.setdefault(collective, []).append(algorithm)
    return used


def _totals(summaries: list[DeviceSummary], fidelity: Fidelity) -> Counts:
    counts = msgspec.structs.asdict(total(each.counters for each in summaries)) if summaries else {}
    if not fidelity.has_frames:
        counts = {name: count if name in COUNTED_BY_FLOWS else None for name, count in counts.items()}
    return Counts(counts)


def _digest(summaries: list[DeviceSummary], ends: list[RankEnded]) -> str:
    arrivals = [summary.digests for summary in summaries]
    # An error's message is left out: it may hold a path or an address.
    results = [(end.time, end.value, end.failure and end.failure.kind) for end in ends]
    return hashlib.blake2b(msgspec.msgpack.encode([arrivals, results]), digest_size=8).hexdigest()
