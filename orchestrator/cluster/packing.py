"""A run's outcome on its way to a client."""

from __future__ import annotations

from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.messages import PackedOutcome
from fabriclab.orchestrator.results.result import (
    Counts,
    ErrorRecord,
    EventRecord,
    FaultRecord,
    FlowRecord,
    JobRecord,
    RankRecord,
    Result,
)
from fabriclab.orchestrator.run.outcome import Outcome

_PLAIN = ("failures", "recoveries", "devices", "leaks", "deaths", "logs", "observation", "struck")


def pack(outcome: Outcome) -> PackedOutcome:
    return PackedOutcome(values.pack(outcome.result), **{field: getattr(outcome, field) for field in _PLAIN})


def unpack(packed: PackedOutcome) -> Outcome:
    result = Result(values.unpack(packed.result))
    result["counters"] = Counts(result.counters)
    for field, record in (
        ("ranks", RankRecord),
        ("jobs", JobRecord),
        ("flows", FlowRecord),
        ("faults", FaultRecord),
        ("timeline", EventRecord),
    ):
        result[field] = list(map(record, result[field]))
    for rank in result.ranks:
        rank["error"] = rank.error and ErrorRecord(rank.error)
    return Outcome(result, **{field: getattr(packed, field) for field in _PLAIN})
