"""When deliveries and ranks get their turn: as the fabric times them, or as an adversary would."""

from __future__ import annotations

import enum

from fabriclab.core.errors import ConfigError, suggest

TIMES_MEAN_NOTHING = "deliveries and ranks were delayed on purpose, so its times mean nothing"


class Schedule(enum.StrEnum):
    NATURAL = "natural"
    HOSTILE = "hostile"


def parse_schedule(value: object) -> Schedule:
    word = str(value).strip().lower()
    if word not in list(Schedule):
        raise ConfigError(f"'{value!s:.60}' is not a schedule; {suggest(word, list(map(str, Schedule)))}")
    return Schedule(word)
