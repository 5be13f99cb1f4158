"""A run's outcome as bytes, as a cluster keeps it and sends it to a client."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import msgspec

from fabriclab.numerics import values
from fabriclab.orchestrator.results.result import (
    Counts,
    ErrorRecord,
    EventRecord,
    FaultRecord,
    FlowRecord,
    JobRecord,
    RankRecord,
    Result,
    RolloutCheckRecord,
    RolloutDeviceRecord,
    RolloutRecord,
    TraceCallRecord,
    TraceRecord,
)
from fabriclab.orchestrator.run.outcome import Outcome


def pack(outcome: Outcome) -> bytes:
    """The exceptions and the capture's path are left out, since they mean nothing in another process."""
    # Ranks return arrays and tuples, which only `values` keeps exactly.
    result = cast(Result, values.pack(outcome.result))
    return msgspec.msgpack.encode(dataclasses.replace(outcome, result=result, originals={}, capture=None))


def unpack(packed: bytes) -> Outcome:
    return msgspec.msgpack.decode(packed, type=Outcome, dec_hook=_unpack_result)


def _unpack_result(kind: type, packed: Any) -> Result | None:
    """msgspec asks this for each field whose type it does not know. Only the result has a value."""
    if kind is not Result:
        return None
    result = Result(values.unpack(packed))
    result["counters"] = Counts(result.counters)
    for field, record in (
        ("ranks", RankRecord),
        ("jobs", JobRecord),
        ("flows", FlowRecord),
        ("faults", FaultRecord),
        ("timeline", EventRecord),
    ):
        result[field] = list(map(record, result[field]))
    # A job that an earlier version archived has none.
    result["rollouts"] = [
        RolloutRecord(
            rollout,
            devices=list(map(RolloutDeviceRecord, rollout["devices"])),
            checks=list(map(RolloutCheckRecord, rollout["checks"])),
        )
        for rollout in result.get("rollouts", ())
    ]
    for job in result.jobs:
        if "trace" in job:
            calls = list(map(TraceCallRecord, job["trace"]["collectives"]))
            job["trace"] = TraceRecord(job["trace"], collectives=calls)
    for rank in result.ranks:
        if rank.error:
            rank["error"] = ErrorRecord(rank.error)
    return result
