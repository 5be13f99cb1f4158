"""Shrinks a failing scenario, as a property-based tester shrinks its example.

A random scenario has several faults and settings, and most have nothing to do with the bug. So each is tried
without: first each fault, then each drawn setting, then the job with fewer iterations, ranks and bytes. A
candidate that still fails takes the scenario's place, and the search starts over from it. It ends when no
single step keeps the failure, so the result is a local minimum, and not always the smallest there is.

"Still fails" means with the same kind of violation. Any failure at all would let the search slide from the
bug that was found to a different one. The message may change, since it names ranks and times.

Runs are repeatable, so one run settles each candidate. What the user fixed is never taken out.
"""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.experiments.chaos.trial import Scenario, try_out
from fabriclab.orchestrator.experiments.drill.invariants import Violation
from fabriclab.orchestrator.experiments.repeated_scripts import names_a_script
from fabriclab.orchestrator.run.launch import RunOptions

_MAX_TRIES = 300
# Each run of a script takes seconds.
_MAX_TRIES_OF_A_SCRIPT = 20
# The least value of each of a job's numbers, and the unit of which it stays a multiple.
_JOB_NUMBERS = {"iters": (1, 1), "ranks": (2, 1), "size": (8, 8)}


def shrink(
    scenario: Scenario, violation: Violation, fixed: set[str], options: RunOptions, since: int | None = None
) -> tuple[Scenario, Violation]:
    """`fixed` has the settings and job keys that the user gave. `since` is as for `try_out`."""
    tries = 0
    most_tries = _MAX_TRIES_OF_A_SCRIPT if names_a_script(scenario["job"]) else _MAX_TRIES
    smaller = _smaller(scenario, fixed)
    while tries < most_tries and (candidate := next(smaller, None)):
        tries += 1
        try:
            found = try_out(candidate, options, since=since).violation
        except ConfigError:
            # It is no valid drill, as when a fault names a rank that the smaller job has not got.
            continue
        if found and found.kind == violation.kind:
            scenario = candidate
            violation = found
            smaller = _smaller(candidate, fixed)
    return scenario, violation


def _smaller(scenario: Scenario, fixed: set[str]) -> Iterator[Scenario]:
    faults = scenario["faults"]
    settings = scenario["set"]
    job = scenario["job"]
    if names_a_script(job) and len(settings.keys() - fixed) > 1:
        # Its tries are few, and most failures need none of the drawn settings.
        yield {**scenario, "set": {key: value for key, value in settings.items() if key in fixed}}
    for index in range(len(faults)):
        yield {**scenario, "faults": faults[:index] + faults[index + 1 :]}
    for key in settings:
        if key not in fixed:
            yield {**scenario, "set": {other: value for other, value in settings.items() if other != key}}
    for key, (least, unit) in _JOB_NUMBERS.items():
        if key in job and key not in fixed and job[key] > least:
            yield {**scenario, "job": {**job, key: least}}
            half = job[key] // 2 // unit * unit
            if half > least:
                yield {**scenario, "job": {**job, key: half}}
