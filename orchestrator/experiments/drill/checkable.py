"""Refuses expectations that would check nothing at a drill's fidelity, or under its schedule."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.errors import WrongResult
from fabriclab.model.counters import COUNTED_BY_FLOWS
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.schedule import Schedule
from fabriclab.orchestrator.diagnosis.finding import FOUND_WITHOUT_FRAMES
from fabriclab.orchestrator.experiments.drill.schema import DrillFile
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.run.launch import Run

_ABOUT_TIME = ("time", "p50", "p95", "p99", "recovery", "slowdown")


def require_checkable(keys: DrillFile, document: Document, run: Run) -> None:
    for path, subject, least in _needs(keys):
        if not run.fidelity.covers(least):
            refusal = run.fidelity.refusal(subject, least, run.spell)
            raise document.error(path, f"{refusal}, or leave it out")
    if run.job_set.schedule is Schedule.HOSTILE and (paths := list(_bounds_on_time(keys))):
        raise document.error(paths[0], "times mean nothing under the hostile schedule; leave one of them out")


def _bounds_on_time(keys: DrillFile) -> Iterator[KeyPath]:
    yield from (("expect", key) for key in keys.expect.given() if key in _ABOUT_TIME)
    for name, job in keys.expect.jobs.items():
        yield from (("expect", "jobs", name, key) for key in job.given() if key in _ABOUT_TIME)


def _needs(keys: DrillFile) -> Iterator[tuple[KeyPath, str, Fidelity]]:
    """Those that need most come first."""
    expect = keys.expect
    if expect.same_results:
        yield ("expect", "same_results"), "comparing results", Fidelity.FULL
    if expect.error == WrongResult.__name__:
        yield ("expect", "error"), "finding a wrong result", Fidelity.FULL
    for name in expect.counters.given() if expect.counters else ():  # type: ignore[attr-defined]
        if name not in COUNTED_BY_FLOWS:
            yield ("expect", "counters", name), "this counter", Fidelity.TIMING
    cause = expect.diagnosis.cause if expect.diagnosis else None
    if cause and cause not in FOUND_WITHOUT_FRAMES:
        yield ("expect", "diagnosis"), f"the diagnosis '{cause}'", Fidelity.TIMING
    if keys.deaths:
        yield ("deaths",), "replaying a worker's crash", Fidelity.TIMING
