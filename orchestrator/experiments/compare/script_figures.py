"""The step and communication times of a row whose job is a PyTorch script."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from fabriclab.orchestrator.results.result import JobRecord


@dataclass(kw_only=True)
class ScriptFigures:
    """Means over the seeds. Those of calls are of the last attempt, and of the rank that counted most."""

    computing_is_free: bool
    steps: float
    # These two are None where computing is free, or the script has no optimiser.
    median_step_us: float | None = None
    # The median share of a step for which the ranks were blocked on the fabric.
    waiting: float | None = None
    # Summed over all groups and collectives. Calls may overlap computing, and each other.
    calls: float
    calls_bytes: float
    calls_us: float
    calls_us_per_step: float | None = None


def script_figures(runs: list[JobRecord]) -> ScriptFigures | None:
    if not runs:
        return None

    def total(key: str) -> float:
        return statistics.fmean(sum(each[key] for each in run.collectives) for run in runs)

    figures = ScriptFigures(
        computing_is_free=runs[0].computing_is_free,
        steps=statistics.fmean(len(run.waiting) for run in runs),
        calls=total("calls"),
        calls_bytes=total("bytes"),
        calls_us=total("time_us"),
    )
    if all(run.waiting for run in runs):
        figures.calls_us_per_step = figures.calls_us / figures.steps
        if not figures.computing_is_free:
            figures.median_step_us = statistics.fmean(statistics.median(run.steps_us) for run in runs)
            figures.waiting = statistics.fmean(statistics.median(run.waiting) for run in runs)
    return figures
