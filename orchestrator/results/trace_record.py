"""What a job that replayed a trace came to, from the accounts that its ranks returned."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from fabriclab.core.units import US
from fabriclab.model.trace import Trace
from fabriclab.orchestrator.results.result import RankRecord, TraceCallRecord, TraceRecord


def take_trace_record(trace: Trace, ranks: Sequence[RankRecord]) -> TraceRecord:
    """Moves the accounts out of the ranks' results. Unless every rank gave one, nothing is counted."""
    accounts = [rank.result for rank in ranks]
    for rank in ranks:
        rank["result"] = None
    record = TraceRecord(
        name=trace.name,
        format=trace.format,
        ranks=trace.ranks,
        passes=None,
        compute_us=None,
        exposed_communication_us=None,
        most_exposed_us=None,
        bubble_us=None,
        collectives=[],
        changes=trace.changes,
        notes=trace.notes,
        warnings=trace.warnings,
    )
    if all(accounts):
        record.update(
            passes=accounts[0]["passes"],
            compute_us=statistics.fmean(account["computing"] for account in accounts) / US,
            exposed_communication_us=statistics.fmean(account["exposed"] for account in accounts) / US,
            most_exposed_us=max(account["most_exposed"] for account in accounts) / US,
            bubble_us=statistics.fmean(account["bubble"] for account in accounts) / US,
            collectives=_collectives(accounts),
        )
    return record


def _collectives(accounts: list[dict[str, Any]]) -> list[TraceCallRecord]:
    rows: dict[str, TraceCallRecord] = {}
    for rank, account in enumerate(accounts):
        for collective, group, calls, size, buffer in account["calls"]:
            if collective not in rows:
                rows[collective] = _empty_row(collective)
            row = rows[collective]
            row["calls_of_all_ranks"] += calls
            row["bytes_of_all_ranks"] += size
            if rank == 0:
                row["calls"] += calls
                row["bytes"] += size
                row["buffer_bytes"] += buffer
            if rank == 0 and group:
                row.by_group[group] = {"calls": calls, "bytes": size}
    return [rows[collective] for collective in sorted(rows)]


def _empty_row(collective: str) -> TraceCallRecord:
    return TraceCallRecord(
        collective=collective,
        calls=0,
        bytes=0,
        buffer_bytes=0,
        by_group={},
        calls_of_all_ranks=0,
        bytes_of_all_ranks=0,
    )
