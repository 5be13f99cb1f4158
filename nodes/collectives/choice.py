"""Which algorithm runs a collective."""

from __future__ import annotations

from fabriclab.core.errors import ConfigError, suggest

ALGORITHMS = ("switch", "ring")


def choose_algorithm(wanted: str | None, has_engine: bool) -> str:
    if wanted is None:
        return "switch" if has_engine else "ring"
    algo = str(wanted).lower()
    if algo not in ALGORITHMS:
        raise ConfigError(f"'{wanted}' is not an algorithm; {suggest(algo, ALGORITHMS)}")
    if algo == "switch" and not has_engine:
        raise ConfigError(
            "'switch' needs a switch with reduce_slots above 0 that every rank is cabled to, "
            "and this fabric has none; use 'ring'"
        )
    return algo
