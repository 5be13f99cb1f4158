"""`KEY=a,b,c`, and the combinations that several of them make."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from fabriclab.core.errors import ConfigError

JOB_KEYS = ("size", "algo")
PARAM = "param."
_MAX_COMBINATIONS = 1_000


def combinations(texts: Iterable[str], name: str) -> list[dict[str, str]]:
    """The last sweep varies fastest. With none, there is one empty combination. Errors start with `name`."""
    sweeps: dict[str, list[str]] = {}
    for text in texts:
        key, equals, listed = text.partition("=")
        key = key.strip()
        # A parameter's name is the user's own, and keeps its case.
        key = PARAM + key[len(PARAM) :] if key.lower().startswith(PARAM) else key.lower()
        values = _split(listed)
        if not (key.removeprefix(PARAM) and equals and all(values)):
            raise ConfigError(f"{name} {text}: write it as KEY=a,b,c, such as links.optics=fro,lpo")
        if key in sweeps:
            raise ConfigError(f"{name} {text}: {key} is swept twice; list all its values in one")
        if len(set(values)) < len(values):
            raise ConfigError(f"{name} {text}: a value is listed twice; keep one")
        sweeps[key] = values
    if (count := math.prod(map(len, sweeps.values()))) > _MAX_COMBINATIONS:
        raise ConfigError(f"{name}: {count:,} combinations are too many; use {_MAX_COMBINATIONS:,} or fewer")
    return [dict(zip(sweeps, values, strict=True)) for values in itertools.product(*sweeps.values())]


def _split(text: str) -> list[str]:
    """Commas inside brackets belong to a value."""
    values = []
    start = 0
    depth = 0
    for place, letter in enumerate(text):
        if letter in "[{":
            depth += 1
        elif letter in "]}":
            depth -= 1
        elif letter == "," and depth <= 0:
            values.append(text[start:place].strip())
            start = place + 1
    return [*values, text[start:].strip()]
