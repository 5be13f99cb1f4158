"""Compares a run with a result that another version recorded, in all that does not depend on times."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from fabriclab.core.errors import Aborted, TimeLimit, name_ranks
from fabriclab.orchestrator.results.result import Result, as_json

# Whether a rank ends by itself before it is stopped with one of these is a matter of time.
_STOPPED = (Aborted.__name__, TimeLimit.__name__)


class _Error(msgspec.Struct):
    type: str


class _Rank(msgspec.Struct):
    rank: int
    result: Any
    error: _Error | None
    job: str | None = None

    @property
    def ending(self) -> str:
        return self.error.type if self.error else "no error"


class Ending(msgspec.Struct):
    """The part of a result that holds from version to version."""

    ok: bool
    ranks: list[_Rank]
    processes: int = 0

    def error_types(self) -> list[str]:
        """Aborted is left out, since it only follows from another error."""
        return sorted({rank.error.type for rank in self.ranks if rank.error} - {Aborted.__name__})


def differences(recorded: Ending, result: Result) -> Iterator[str]:
    # The recorded result went through JSON, which turns tuples and arrays into lists, so this one does too.
    now = msgspec.json.decode(json.dumps(as_json({"ok": result.ok, "ranks": result.ranks})), type=Ending)
    if now.ok != recorded.ok:
        yield "the job succeeds, and it failed then" if now.ok else "the job fails, and it succeeded then"
    if now.error_types() != recorded.error_types():
        yield f"its errors are {_listed(now)}, and were {_listed(recorded)}"
    if len(now.ranks) != len(recorded.ranks):
        yield f"it has {len(now.ranks):,} ranks, and had {len(recorded.ranks):,}"
        return
    ranks_by_change: dict[tuple[str | None, str], list[int]] = {}
    for before, after in zip(recorded.ranks, now.ranks, strict=True):
        if change := _change(before, after):
            ranks_by_change.setdefault((after.job, change), []).append(after.rank)
    for (job, change), ranks in ranks_by_change.items():
        of_job = f" of {job}" if job else ""
        yield f"{name_ranks(ranks)}{of_job}: {change}"


def _listed(ending: Ending) -> str:
    return ", ".join(ending.error_types()) or "none"


def _change(before: _Rank, after: _Rank) -> str | None:
    if before.ending in _STOPPED or after.ending in _STOPPED:
        return None
    if before.ending != after.ending:
        return f"{after.ending} in place of {before.ending}"
    return None if before.result == after.result else "another result was returned"
