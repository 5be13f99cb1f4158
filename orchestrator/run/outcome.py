"""Puts a finished run's pieces together: the result, its digest, and the error that comes first."""

from __future__ import annotations

import hashlib
import itertools
from dataclasses import dataclass, field

import msgspec

from fabriclab.core import values
from fabriclab.core.counters import Counters
from fabriclab.core.errors import Aborted
from fabriclab.core.failure import Failure
from fabriclab.core.management import DeviceSummary, RankEnded
from fabriclab.core.units import US, format_time
from fabriclab.nodes.jobs.spec import FlowsProgram, Job
from fabriclab.orchestrator.run.conductor import Conductor
from fabriclab.orchestrator.run.result import (
    VERSION,
    Counts,
    ErrorRecord,
    FaultRecord,
    FlowRecord,
    RankRecord,
    Result,
)
from fabriclab.orchestrator.topology.load import Topology


@dataclass
class Outcome:
    result: Result
    failures: dict[int, Failure]
    # What the programs raised, where they ran in this process.
    originals: dict[int, BaseException] = field(default_factory=dict)

    def first_error(self) -> BaseException | None:
        """That of the lowest rank which failed by itself, not because another did."""
        if not self.failures:
            return None
        rank = min(self.failures, key=lambda rank: (self.failures[rank].is_a(Aborted), rank))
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
    ends = [run.ended[rank] for rank in range(job.ranks)]
    summaries = sorted(run.summaries or [], key=lambda summary: summary.name)
    time = max(end.time for end in ends)
    ranks = [_rank_record(end) for end in ends]
    faults, warnings = _fault_records(run, topology, time)
    result = Result(
        version=VERSION,
        ok=all(rank.ok for rank in ranks),
        seed=seed,
        digest=_digest(summaries, ends) if summaries else None,
        time_us=time / US,
        wall_s=round(wall, 3),
        processes=processes,
        steps_us=_step_times(summaries),
        ranks=ranks,
        flows=_take_flow_records(job.program, ranks) if isinstance(job.program, FlowsProgram) else [],
        faults=faults,
        counters=_totals(summaries),
        algorithms=_algorithms(summaries),
        warnings=warnings,
    )
    return Outcome(result, {end.rank: end.failure for end in ends if end.failure})


def _rank_record(end: RankEnded) -> RankRecord:
    error = None
    if failure := end.failure:
        details = {"ranks": list(failure.ranks), "traceback": failure.traceback}
        error = ErrorRecord(type=failure.kind, message=failure.message)
        error |= {key: value for key, value in details.items() if value}
    return RankRecord(
        rank=end.rank,
        device=f"xpu{end.rank}",
        ok=error is None,
        time_us=end.time / US,
        result=values.unpack(end.value),
        error=error,
    )


def _take_flow_records(program: FlowsProgram, ranks: list[RankRecord]) -> list[FlowRecord]:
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


def _fault_records(run: Conductor, topology: Topology, end: int) -> tuple[list[FaultRecord], list[str]]:
    records, warnings = [], []
    for number, fault in enumerate(topology.faults):
        fired = run.faults.fired.get(number)
        # A drop may hit one of the acknowledgements that follow the end.
        if fired is not None and (fired <= end or fault.kind == "drop"):
            records.append(FaultRecord({fault.kind: fault.target, "fired_us": fired / US}))
            continue
        records.append(FaultRecord({fault.kind: fault.target, "fired_us": None}))
        late = fault.entry.at > end
        reason = (
            f"the job ended at {format_time(end)}" if late else f"fewer than {fault.entry.nth} frames passed"
        )
        warnings.append(f"the fault '{fault.kind}: {fault.target}' never fired: {reason}")
    return records, warnings


def _step_times(summaries: list[DeviceSummary]) -> list[float]:
    steps = itertools.zip_longest(*(summary.step_times for summary in summaries), fillvalue=0)
    return [max(step) / US for step in steps]


def _algorithms(summaries: list[DeviceSummary]) -> dict[str, list[str]]:
    used: dict[str, list[str]] = {}
    for collective, algorithm in sorted({pair for summary in summaries for pair in summary.algorithms}):
        used.setdefault(collective, []).append(algorithm)
    return used


def _totals(summaries: list[DeviceSummary]) -> Counts:
    columns = zip(*(msgspec.structs.astuple(summary.counters) for summary in summaries), strict=True)
    return Counts(zip(Counters.__struct_fields__, map(sum, columns), strict=False))


def _digest(summaries: list[DeviceSummary], ends: list[RankEnded]) -> str:
    arrivals = [summary.digests for summary in summaries]
    # An error's message is left out: it may hold a path or an address.
    results = [(end.time, end.value, end.failure and end.failure.kind) for end in ends]
    return hashlib.blake2b(msgspec.msgpack.encode([arrivals, results]), digest_size=8).hexdigest()
