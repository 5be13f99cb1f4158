"""Finds the whole servers that a job holds in reserve. Their xPUs then are spares like any others."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.model.wiring import Wiring


def count_spare_servers(wanted: object, wiring: Wiring) -> int:
    """It is 0 if `wanted` is None."""
    number = 0 if wanted is None else whole_number(wanted, 0, wiring.xpus)
    servers = len(wiring.xpus_by_server)
    if number and not servers:
        raise ConfigError("only scale_up or a rail shape has servers; hold single xPUs with spares")
    if number and number >= servers:
        raise ConfigError(f"leaves none of the {servers} servers for the ranks; raise shape.xpus")
    return number


def whole_servers(wiring: Wiring, free: Iterable[int], wanted: int) -> list[list[int]]:
    """The xPUs of each server that has only free ones, in order. There must be `wanted` at least."""
    free_xpus = set(free)
    whole = [xpus for xpus in wiring.xpus_by_server if free_xpus.issuperset(xpus)]
    if len(whole) < wanted:
        problem = f"asks for {wanted}, but the whole servers that are left number {len(whole)}"
        raise ConfigError(f"{problem}; use fewer ranks, or more xPUs")
    return whole


def xpus_of_last_servers(wiring: Wiring, free: Iterable[int], wanted: int) -> list[int]:
    whole = whole_servers(wiring, free, wanted)
    return [xpu for xpus in whole[len(whole) - wanted :] for xpu in xpus]
