"""Puts a finished run's pieces together: the result, its digest, and the error that comes first."""

from __future__ import annotations

import hashlib
import itertools
from dataclasses import dataclass, field

import msgspec

from fabriclab.core import values
from fabriclab.core.counters import total
from fabriclab.core.errors import Aborted
from fabriclab.core.failure import Failure
from fabriclab.core.management import DeviceSummary, RankEnded
from fabriclab.core.units import US
from fabriclab.nodes.jobs.spec import FlowsProgram, Incast, Job, Permutation, Program, WorkloadProgram
from fabriclab.orchestrator.run.conductor import Conductor
from fabriclab.orchestrator.run.deaths import Death
from fabriclab.orchestrator.run.fault_log import fault_records, timeline_records
from fabriclab.orchestrator.run.result import (
    VERSION,
    Counts,
    ErrorRecord,
    FlowRecord,
    RankRecord,
    Result,
)
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.runtime.protocol import LogLine


@dataclass
class Outcome:
    result: Result
    # By rank, leaving aside those that the others went on without.
    failures: dict[int, Failure]
    # For each fault that fired, how long until a step next ended; None if none did.
    recoveries: list[int | None]
    # Those of killed devices included.
    devices: list[DeviceSummary]
    # What devices still held once the fabric was quiet.
    leaks: list[str]
    deaths: list[Death]
    logs: list[LogLine]
    # What the programs raised, where they ran in this process.
    originals: dict[int, BaseException] = field(default_factory=dict)

    def _first_failed_rank(self) -> int:
        """The lowest that failed by itself, not because it was killed or another failed."""
        records = self.result.ranks
        return min(
            self.failures,
            key=lambda rank: (self.failures[rank].is_a(Aborted), "killed" in records[rank], rank),
        )

    def first_failure(self) -> Failure | None:
        return self.failures[self._first_failed_rank()] if self.failures else None

    def first_error(self) -> BaseException | None:
        if not self.failures:
            return None
        rank = self._first_failed_rank()
        failure, original = self.failures[rank], self.originals.get(rank)
        if original is not None and _is_for_the_caller(original):
            return original
        error = failure.exception()
        if original is not None:
            # With the program's own frames, a post-mortem debugger opens inside it.
            error.add_note(f"on rank {rank}, with seed {self.result.seed}")
            error.__cause__ = original.__cause__ or (
                original if isinstance(original, BaseExceptionGroup) else None
            )
            return error.with_traceback(original.__traceback__)
        error.add_note(f"on rank {rank}, with seed {self.result.seed}\n{failure.traceback}".rstrip())
        return error


def _is_for_the_caller(error: BaseException) -> bool:
    """Quitting a debugger, and pytest's `skip`, `fail` and `exit`, mean something only as themselves."""
    return type(error).__module__ in ("bdb", "_pytest.outcomes") or type(error).__name__ in (
        "Skipped",
        "Failed",
    )


def conclude(run: Conductor, topology: Topology, job: Job, seed: int, processes: int, wall: float) -> Outcome:
    fabric, roster = run.fabric, run.fabric.roster
    ends = [roster.ended[xpu] for xpu in roster.last_holders()]
    living = sorted(run.summaries or [], key=lambda summary: summary.name)
    # Stable, so a device's incarnations stay in order.
    summaries = (
        sorted(fabric.devices.last_words + living, key=lambda each: each.name)
        if run.summaries is not None
        else []
    )
    time, steps = max(end.time for end in ends), _steps(summaries)
    ranks = [_rank_record(rank, end, end.address in roster.killed) for rank, end in enumerate(ends)]
    failures = {
        rank: end.failure
        for rank, end in enumerate(ends)
        if end.failure and end.address not in roster.excused
    }
    faults, warnings, fired = fault_records(fabric, topology, time)
    recovered = [next((end for _, end in steps if end > each), None) for each in fired]
    result = Result(
        version=VERSION,
        ok=not failures,
        seed=seed,
        digest=None if run.summaries is None else _digest(living, ends),
        time_us=time / US,
        wall_s=round(wall, 3),
        processes=processes,
        steps_us=[duration / US for duration, _ in steps],
        ranks=ranks,
        flows=_take_flow_records(job.program, ranks),
        faults=faults,
        counters=_totals(summaries),
        algorithms=_algorithms(summaries),
        timeline=timeline_records(fabric.agenda.timeline, recovered, time),
        warnings=warnings,
    )
    recoveries = [end and end - start for start, end in zip(fired, recovered, strict=True)]
    leaks = [
        f"{each.name} holds {n} {what}"
        for each in living
        for what, n in each.held.items()
        if n and run.drained
    ]
    logs = sorted(fabric.clock.logs, key=lambda line: line[:2])
    return Outcome(result, failures, recoveries, summaries, leaks, fabric.deaths.log, logs)


def _rank_record(rank: int, end: RankEnded, killed: bool) -> RankRecord:
    error = None
    if failure := end.failure:
        details = {"ranks": list(failure.ranks), "traceback": failure.traceback}
        error = ErrorRecord(type=failure.kind, message=failure.message)
        error |= {key: value for key, value in details.items() if value}
    return RankRecord(
        rank=rank,
        device=f"xpu{end.address}",
        ok=error is None,
        time_us=end.time / US,
        result=values.unpack(end.value),
        error=error,
        **({"killed": True} if killed else {}),
    )


def _take_flow_records(program: Program, ranks: list[RankRecord]) -> list[FlowRecord]:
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


def _steps(summaries: list[DeviceSummary]) -> list[tuple[int, int]]:
    """How long each step took its slowest rank, and when the last rank ended it."""
    steps = (
        [span for span in step if span] for step in itertools.zip_longest(*(each.steps for each in summaries))
    )
    return [(max(end - start for start, end in step), max(end for _, end in step)) for step in steps if step]


def _algorithms(summaries: list[DeviceSummary]) -> dict[str, list[str]]:
    used: dict[str, list[str]] = {}
    for collective, algorithm in sorted({pair for summary in summaries for pair in summary.algorithms}):
        used.setdefault(collective, []).append(algorithm)
    return used


def _totals(summaries: list[DeviceSummary]) -> Counts:
    return Counts(msgspec.structs.asdict(total(each.counters for each in summaries)) if summaries else {})


def _digest(summaries: list[DeviceSummary], ends: list[RankEnded]) -> str:
    arrivals = [summary.digests for summary in summaries]
    # An error's message is left out: it may hold a path or an address.
    results = [(end.time, end.value, end.failure and end.failure.kind) for end in ends]
    return hashlib.blake2b(msgspec.msgpack.encode([arrivals, results]), digest_size=8).hexdigest()
