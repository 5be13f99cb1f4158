"""The races of a run: as the result lists them, and as a person reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgspec

from fabriclab.core.errors import DataRace
from fabriclab.core.wording import count
from fabriclab.model.races import Race
from fabriclab.orchestrator.results.result import AccessRecord, RaceRecord

_RACES_SHOWN = 10


def race_record(race: Race, *, seed: int, job: str | None, command: str | None) -> RaceRecord:
    record = RaceRecord(seed=seed, **msgspec.structs.asdict(race), command=command)
    record["first"] = AccessRecord(msgspec.structs.asdict(race.first))
    record["second"] = AccessRecord(msgspec.structs.asdict(race.second))
    if job:
        record["job"] = job
    return record


def headline(race: RaceRecord) -> str:
    return f"nothing orders {_access(race.first)} and {_access(race.second)}"


def _access(access: AccessRecord) -> str:
    return f"rank {access.rank}'s {access.access} at {access.file}:{access.line}"


def race_lines(races: Sequence[RaceRecord]) -> Iterator[str]:
    for race in races[:_RACES_SHOWN]:
        of_job = f" in job {race.job}" if "job" in race else ""
        yield f"race{of_job} on {race.elements} of {race.memory}"
        for label in ("first", "second"):
            access = race[label]
            yield f"  {label:<8}{_access(access)}" + (f", on {access.elements}" if access.elements else "")
        yield f"  why     {race.why}"
        yield f"  cure    {race.cure}"
        yield f"  repeat  {race.command or f'the same run, with seed {race.seed}'}"
    if len(races) > _RACES_SHOWN:
        yield f"{count(len(races) - _RACES_SHOWN, 'more race')}; --json has them all"


def race_error(races: Sequence[RaceRecord]) -> DataRace:
    error = DataRace("\n".join([count(len(races), "race"), *race_lines(races)]))
    error.races = list(races)
    return error
