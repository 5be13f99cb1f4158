"""A race as plain data: two accesses that nothing orders. docs/races.md has the rule."""

from __future__ import annotations

import msgspec

# The warning of a changed source ends so. The checker's other warnings say what it could not check.
SOURCE_WAS_COPIED = "fabriclab has copied it, but real libraries do not"


class RacingAccess(msgspec.Struct, frozen=True, kw_only=True):
    """One of the two accesses of a race."""

    # In the job's group of all ranks.
    rank: int
    # What it was, such as "put" or "read".
    access: str
    # Where it was started.
    file: str
    line: int
    # All that it touches, such as "elements 0 to 31".
    elements: str = ""


class Race(msgspec.Struct, frozen=True, kw_only=True):
    first: RacingAccess
    second: RacingAccess
    # Whose memory it is, such as "rank 1's window of 32 x int64 (opened at job.py:4)".
    memory: str
    # What both touch.
    elements: str
    # Why nothing orders the two, and what is likely to.
    why: str
    cure: str

    @property
    def lines(self) -> frozenset[tuple[str, int]]:
        """Each pair of lines is reported once."""
        return frozenset((each.file, each.line) for each in (self.first, self.second))


class Findings:
    """What the checker has found in one job.

    A rank has this as `services.findings`, which is None unless races are looked for. Code that finds races
    by its own means hands them to `add`.
    """

    def __init__(self) -> None:
        self.remote_accesses = 0
        self._races: dict[frozenset[tuple[str, int]], Race] = {}
        self._warnings: dict[str, None] = {}

    def add(self, race: Race) -> None:
        self._races.setdefault(race.lines, race)

    def warn(self, text: str) -> None:
        self._warnings[text] = None

    @property
    def races(self) -> list[Race]:
        return list(self._races.values())

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)
