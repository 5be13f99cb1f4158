"""What a wait on a counter proves.

Additions may land in any order, so the wait does not come after those that it happened to see. It comes after
an access only if the additions that do not come after that access are too few to meet its condition.

A set of accesses is an integer with a bit for each, as in `order.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any


def implied(additions: Iterable[tuple[int, int]], *, among: int, needed: int) -> int:
    """Those of the accesses `among` without which the additions sum to less than `needed`.

    Each addition is the set of accesses that it comes after, and its amount.
    """
    # The accesses, grouped by the sum of the additions so far that do not come after them.
    groups = {0: among}
    for known, amount in additions:
        regrouped: dict[int, int] = {}
        for total, accesses in groups.items():
            preceding = accesses & known
            if preceding:
                regrouped[total] = regrouped.get(total, 0) | preceding
            if preceding != accesses and total + amount < needed:
                regrouped[total + amount] = regrouped.get(total + amount, 0) | accesses ^ preceding
        groups = regrouped
        if not groups:
            break
    result = 0
    for accesses in groups.values():
        result |= accesses
    return result


def margin(value: Any, comparison: str, goal: Any, *, least: float, most: float) -> tuple[int, int] | None:
    """The sign of the additions that lead to the goal, and how much of them the wait could have done without.

    `least` and `most` are the extremes of the amounts that were added. None if sums do not decide the wait,
    as when it asks for one exact total of unequal amounts.
    """
    try:
        excess = value - goal if isinstance(goal, int) else value - float(goal)
        if not math.isfinite(excess):
            return None
    except (TypeError, ValueError, OverflowError):
        return None
    if comparison in ("==", "!="):
        if least < 0 < most or (comparison == "==" and least != most):
            return None
        sign = 1 if most > 0 else -1
    else:
        sign = 1 if comparison.startswith(">") else -1
    is_strict = comparison in ("<", ">", "!=")
    spare = math.ceil(sign * excess) - 1 if is_strict else math.floor(sign * excess)
    return (sign, spare) if spare >= 0 else None
