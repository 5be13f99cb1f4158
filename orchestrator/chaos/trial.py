"""Runs one scenario, which is a drill as plain data, and judges it."""

from __future__ import annotations

import contextlib
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabriclab.core.errors import TimeLimit
from fabriclab.orchestrator.drill.invariants import Broken, broken_invariant, changed_results
from fabriclab.orchestrator.drill.load import Amendments, Drill, load_drill
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.run.launch import Observer, Run, RunOptions
from fabriclab.orchestrator.run.outcome import Outcome

Scenario = dict[str, Any]


@dataclass
class Trial:
    drill: Drill
    # None if a device crashed.
    outcome: Outcome | None
    broken: Broken | None


def load(scenario: Scenario, options: RunOptions) -> Drill:
    return load_drill("chaos", Document.of(scenario, "chaos"), Path(), Amendments(options))


def try_out(scenario: Scenario, options: RunOptions) -> Trial:
    drill = load(scenario, options)
    try:
        outcome = _execute(drill.run)
        broken = broken_invariant(drill.run, outcome)
        if not broken and drill.expect.same_results and drill.run.topology.faults:
            broken = changed_results(outcome, _execute(drill.without_faults()))
    except Exception as error:
        return Trial(drill, None, Broken(f"Crash ({type(error).__name__})", traceback.format_exc(-2).strip()))
    return Trial(drill, outcome, broken)


def _execute(run: Run) -> Outcome:
    if run.processes or not run.job.runs_user_code:
        return run.execute()
    with _stall_alarm(run.stall_seconds) as observe:
        return run.execute(observe)


@contextlib.contextmanager
def _stall_alarm(seconds: float) -> Iterator[Observer]:
    """In this process, only a signal can stop a program that never awaits. It counts processor time."""
    moved = True

    def observe(*_: int) -> None:
        nonlocal moved
        moved = True

    def check(*_: object) -> None:
        nonlocal moved
        if not moved:
            raise TimeLimit(
                f"it ran for {seconds:g} s without awaiting; if it is only slow, raise --stall-limit"
            )
        moved = False

    before = signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield observe
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
