"""Makes a failing scenario as small as it can be while it still fails in the same way."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.experiments.chaos.trial import Scenario, try_out
from fabriclab.orchestrator.experiments.drill.invariants import Broken
from fabriclab.orchestrator.run.launch import RunOptions

_MAX_TRIES = 300


def shrink(
    scenario: Scenario, broken: Broken, fixed: set[str], options: RunOptions
) -> tuple[Scenario, Broken]:
    """`fixed` has the settings and job keys that the user gave."""
    tries = 0
    smaller = _smaller(scenario, fixed)
    while tries < _MAX_TRIES and (candidate := next(smaller, None)):
        tries += 1
        try:
            found = try_out(candidate, options).broken
        except ConfigError:
            continue
        if found and found.kind == broken.kind:
            scenario = candidate
            broken = found
            smaller = _smaller(candidate, fixed)
    return scenario, broken


def _smaller(scenario: Scenario, fixed: set[str]) -> Iterator[Scenario]:
    faults = scenario["faults"]
    settings = scenario["set"]
    job = scenario["job"]
    for index in range(len(faults)):
        yield {**scenario, "faults": faults[:index] + faults[index + 1 :]}
    for key in settings:
        if key not in fixed:
            yield {**scenario, "set": {other: value for other, value in settings.items() if other != key}}
    for key, least, unit in (("iters", 1, 1), ("ranks", 2, 1), ("size", 8, 8)):
        if key in job and key not in fixed and job[key] > least:
            for value in dict.fromkeys((least, max(least, job[key] // 2 // unit * unit))):
                yield {**scenario, "job": {**job, key: value}}
