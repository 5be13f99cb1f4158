"""Refuses a shape that is too large, or that cannot have its number of xPUs."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.sections import MAX_CABLES, MAX_SWITCHES, MAX_XPUS

_KEYS_THAT_LIMIT_THE_COUNT = ("xpus_per_host", "radix", "oversubscription", "dimensions")


def require_within_limits(document: Document, *, switches: int = 0, cables: int = 0) -> None:
    # A scale-up section may have no shape, and give its switches by `planes`.
    path = ("shape",) if "shape" in document.data else ()
    for count, limit, what in ((switches, MAX_SWITCHES, "switches"), (cables, MAX_CABLES, "cables")):
        if count > limit:
            raise document.error(path, f"has {count:,} {what}; the limit is {limit:,}")


def wrong_count_error(document: Document, what: str, xpus: int, fits: Callable[[int], object]) -> ConfigError:
    """The error names the nearest counts below and above `xpus` for which `fits` is true."""
    below = next(filter(fits, range(xpus - 1, 0, -1)), None)
    above = next(filter(fits, range(xpus + 1, MAX_XPUS + 1)), None)
    nearest = [str(count) for count in (below, above) if count is not None]
    remedy = f"use {' or '.join(nearest)}" if nearest else "no count fits its other keys"
    problem = f"{what} cannot have {xpus} xPUs; {remedy}"
    involving = [("shape", key) for key in _KEYS_THAT_LIMIT_THE_COUNT]
    if document.prefix:
        # This is the shape of a scale-up domain, whose size is given outside it.
        return document.error(("xpus",), f"{problem} in every domain, the last one too", involving)
    return document.error(("shape", "xpus"), problem, involving)
