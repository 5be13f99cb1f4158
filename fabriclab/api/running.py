"""`fabriclab.run` and `fabriclab.run_async`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.job_options import JobKeywords, as_job_options
from fabriclab.nodes.program.sources import TURN
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.results.result import Result
from fabriclab.orchestrator.run.launch import AUTO, Run, RunOptions
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.loading.load import Source, load_topology
from fabriclab.runtime.bystanders import importing_between_turns

Program = Callable[..., Any] | str | os.PathLike[str] | None


class _RunKeywords(TypedDict, total=False):
    seed: int
    set: Mapping[str, Any] | None
    faults: Iterable[str | Mapping[str, Any]] | None
    workers: int | str | None
    time_limit: str | None
    stall_limit: str | None
    verbose: int
    out: str | os.PathLike[str] | None
    capture: str | Sequence[str] | None


class Options(_RunKeywords, JobKeywords, total=False):
    """Each means what the flag of the same name does."""


def run(
    topology: Source, program: Program = None, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    """Runs one job, and raises the first rank's error unless `check` is false.

    `topology` is a bundled name, a path or a mapping. `program` is an `async def main(xpu)` or the path
    of a file that has one; without it the job is a built-in collective, a `workload`, `flows`, or those
    of a `job` file. Without `workers`, devices run in this process unless two others would be faster.
    """
    __tracebackhide__ = True
    return _warned(run_quietly(topology, program, check=check, **options))


async def run_async(
    topology: Source, program: Program = None, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    """`run` on a thread, so that the caller's loop goes on. Cancelling it stops the run and cleans up."""
    __tracebackhide__ = True
    return _warned(await run_quietly_async(topology, program, check=check, **options))


def run_quietly(
    topology: Source, program: Program, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    """Leaves the result's warnings to the caller."""
    __tracebackhide__ = True
    return _deliver(execute_and_keep(*_prepare(topology, program, options)), check)


async def run_quietly_async(
    topology: Source, program: Program, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    __tracebackhide__ = True
    prepared = _prepare(topology, program, options)
    cancelled = threading.Event()

    def stop_if_cancelled(*_: int) -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError

    run = prepared[0]
    has_ranks_here = run.job_set.runs_user_code and not run.processes
    with importing_between_turns() if has_ranks_here else contextlib.nullcontext():
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(None, execute_and_keep, *prepared, stop_if_cancelled)
        try:
            return _deliver(await asyncio.shield(running), check)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(running, return_exceptions=True)
            raise


def _prepare(topology: Source, program: Program, options: Options) -> tuple[Run, Path | None]:
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    for key in options:
        if key not in Options.__annotations__:
            raise ConfigError(f"{key}: unknown option; {suggest(key, Options.__annotations__)}")
    for key in ("set", "params"):
        if not isinstance(given.get(key, {}), Mapping):
            raise ConfigError(f"{key}: expected a dict, not {given[key]!r:.60}")
    changes = [(str(key), Document.of(value, "set")) for key, value in given.pop("set", {}).items()]
    entries = given.pop("faults", [])
    entries = (
        [entries] if isinstance(entries, str | Mapping) or not isinstance(entries, Iterable) else entries
    )
    faults = [parse_fault(entry, f"faults[{index}]") for index, entry in enumerate(entries)]
    run_options = RunOptions(
        given.pop("seed", 0),
        given.pop("workers", AUTO),
        given.pop("time_limit", None),
        given.pop("stall_limit", None),
        given.pop("verbose", 0),
        given.pop("capture", ()),
    )
    if not isinstance(topology, str | os.PathLike | Mapping):
        raise ConfigError(f"topology: expected a name, a path or a dict, not {topology!r:.60}")
    loaded = load_topology(topology, changes, faults)
    out = unused_folder(given.pop("out", None), str)
    for note in loaded.notes:
        warnings.warn(note, stacklevel=4)
    job_set = build_job_set(as_job_options({**given, "program": program}), loaded, str)
    return Run(loaded, job_set, run_options, str), out


def _deliver(outcome: Outcome, check: bool) -> Result:
    __tracebackhide__ = True
    # The error's class is looked up among the caller's modules, so no rank of another run may be in place.
    with TURN:
        error = outcome.first_error() if check else None
    if error:
        raise error
    return outcome.result


def _warned(result: Result) -> Result:
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=3)
    return result
