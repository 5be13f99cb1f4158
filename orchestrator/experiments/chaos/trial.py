"""Runs one scenario, which is a drill as plain data, and judges it."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from fabriclab.core.errors import TimeLimit
from fabriclab.nodes.xpu import rank
from fabriclab.orchestrator.experiments.drill.invariants import (
    Violation,
    changed_results,
    violated_invariant,
    wrong_call,
)
from fabriclab.orchestrator.experiments.drill.load import Amendments, Drill, load_drill
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.script_runs import as_second_run
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.run.outcome import Outcome

Scenario = dict[str, Any]


@dataclass
class Trial:
    drill: Drill
    # None if a device crashed.
    outcome: Outcome | None
    violation: Violation | None
    # The ends of the ticks in which anything happened.
    ticks: list[int] = field(default_factory=list)


def load(scenario: Scenario, options: RunOptions) -> Drill:
    return load_drill("chaos", Document.of(scenario, "chaos"), Path(), Amendments(options))


def try_out(
    scenario: Scenario, options: RunOptions, *, clean: Outcome | None = None, since: int | None = None
) -> Trial:
    """`clean` is its outcome without faults, if that is known.

    A script may read no file that earlier runs have written `since` that time, from `time.time_ns`.
    """
    drill = load(scenario, options)
    if since is not None:
        drill.run.job_set = as_second_run(drill.run.job_set, since)
    ticks = list[int]()
    try:
        outcome = execute_guarded(drill.run, ticks)
        violation = violated_invariant(drill.run, outcome)
        if (
            not violation
            and drill.run.topology.faults
            and (drill.expect.same_results or outcome.script_calls)
        ):
            clean = clean or execute_guarded(drill.without_faults(), [])
            violation = wrong_call(outcome, clean)
            if not violation and drill.expect.same_results:
                violation = changed_results(outcome, clean)
    except Exception as error:
        return Trial(
            drill, None, Violation(f"Crash ({type(error).__name__})", traceback.format_exc(-2).strip())
        )
    return Trial(drill, outcome, violation, ticks)


def execute_guarded(run: Run, ticks: list[int]) -> Outcome:
    """Stops a program that never awaits, also in this process. `ticks` gets the end of each busy tick."""
    is_unguarded = run.job_set.runs_user_code and not run.processes
    # Only the main thread may handle a signal. On another, such a program needs workers to be stopped.
    can_guard = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_unguarded and can_guard:
            stack.enter_context(_stall_alarm(run.stall_seconds, progress=lambda: len(ticks)))
        return run.execute(lambda now, _: ticks.append(now))


@contextlib.contextmanager
def _stall_alarm(seconds: float, progress: Callable[[], int]) -> Iterator[None]:
    """In this process, only a signal can stop a program that never awaits. It counts processor time."""
    seen = -1

    def check(_: int, frame: FrameType | None) -> None:
        nonlocal seen
        files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if progress() == seen and any(file == rank.__file__ for file in files):
            raise TimeLimit(
                f"it ran for {seconds:g} s without awaiting; if it is only slow, raise --stall-limit"
            )
        seen = progress()

    before = signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
