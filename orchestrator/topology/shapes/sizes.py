"""Refusals of shapes that are too large, or of a count that they cannot have."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.schema import MAX_CABLES, MAX_SWITCHES, MAX_XPUS, Shape


def refuse_oversize(switches: int, cables: int, document: Document) -> None:
    for count, limit, what in ((switches, MAX_SWITCHES, "switches"), (cables, MAX_CABLES, "cables")):
        if count > limit:
            raise document.error(("shape",), f"has {count:,} {what}; the limit is {limit:,}")


def refuse_count(shape: Shape, what: str, fits: Callable[[int], object], document: Document) -> ConfigError:
    sides = range(shape.xpus - 1, 0, -1), range(shape.xpus + 1, MAX_XPUS + 1)
    nearest = [f"{count}" for side in sides for count in itertools.islice(filter(fits, side), 1)]
    mend = f"use {' or '.join(nearest)}" if nearest else "no count fits its other keys"
    return document.error(("shape", "xpus"), f"{what} cannot have {shape.xpus} xPUs; {mend}")
