"""`fabriclab.run`, `fabriclab.run_async` and `fabriclab.torchrun`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from fabriclab.api.inputs import (
    read_fidelity,
    read_job_keys,
    read_out_folder,
    read_run_options,
    read_topology,
)
from fabriclab.api.keywords import (
    Assignments,
    FidelityKeywords,
    Number,
    RecordKeywords,
    checked_keywords,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.repeating import repeating_command
from fabriclab.model.job_options import JobKeywords, LauncherOptions, PathName, RaceOptions, as_job_options
from fabriclab.nodes.program.sources import TURN
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.results.result import Result
from fabriclab.orchestrator.run.launch import AUTO, Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.room import remark_on_a_long_step
from fabriclab.orchestrator.topology.loading.load import Source
from fabriclab.runtime.bystanders import importing_between_turns

Program = Callable[..., Any] | str | os.PathLike[str] | None


class Options(FidelityKeywords, RecordKeywords, JobKeywords, total=False):
    """Each means what the flag of the same name does."""


class TorchrunKeywords(FidelityKeywords, RecordKeywords, RaceOptions, LauncherOptions, total=False):
    nnodes: Number | None
    max_restarts: Number | None
    restart_time: str | None
    as_gpu: bool | None
    compute_rate: str | None
    host_clock: bool | None
    start_date: str | None
    algo: PathName | None
    params: Assignments | None
    ranks: Number | None
    spares: Number | None
    spare_servers: Number | None


@dataclass
class PlannedRun:
    """All its input has been checked, and nothing has been launched."""

    run: Run
    folder: Path | None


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


@takes(TorchrunKeywords)
def torchrun(
    topology: Source,
    script: PathName,
    args: str | Sequence[object] = (),
    *,
    nproc_per_node: Number | None = None,
    module: bool = False,
    check: bool = True,
    **options: Unpack[TorchrunKeywords],
) -> Result:
    """Runs a PyTorch script, a process for each rank. Like `run`, it raises unless `check` is false."""
    __tracebackhide__ = True
    given = {**options, "args": args, "nproc_per_node": nproc_per_node, "module": module}
    planned = plan_torchrun(topology, script, given, PYTHON)
    return _warned(_deliver(execute_and_keep(planned.run, planned.folder), check))


def run_quietly(
    topology: Source, program: Program, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    """Leaves the result's warnings to the caller."""
    __tracebackhide__ = True
    planned = _plan_from_python(topology, program, options)
    return _deliver(execute_and_keep(planned.run, planned.folder), check)


async def run_quietly_async(
    topology: Source, program: Program, *, check: bool = True, **options: Unpack[Options]
) -> Result:
    __tracebackhide__ = True
    planned = _plan_from_python(topology, program, options)
    cancelled = threading.Event()

    def stop_if_cancelled(*_: object) -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError

    run = planned.run
    has_ranks_here = run.job_set.runs_user_code and not run.processes
    with importing_between_turns() if has_ranks_here else contextlib.nullcontext():
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(None, execute_and_keep, run, planned.folder, stop_if_cancelled)
        try:
            return _deliver(await asyncio.shield(running), check)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(running, return_exceptions=True)
            raise


def plan_run(
    topology: Source,
    options: Mapping[str, Any],
    listener: Listener,
    *,
    usual_workers: int | str | None,
) -> PlannedRun:
    fidelity = read_fidelity(options.get("fidelity"), listener)
    fabric = read_topology(topology, options, listener)
    with listener.long_work("planning the job"):
        job_set = build_job_set(
            as_job_options(read_job_keys(options, listener)),
            fabric,
            listener.spell,
            fidelity=fidelity,
        )
        run = Run(fabric, job_set, read_run_options(options, usual_workers=usual_workers), listener.spell)
    if job_set.checks_races:
        run.command = repeating_command(topology, options, run.seed)
    folder = read_out_folder(options.get("out"), listener)
    if remark := remark_on_a_long_step(fabric, job_set, listener.spell):
        listener.on_remark(remark)
    return PlannedRun(run, folder)


def plan_torchrun(
    topology: Source, script: PathName, options: Mapping[str, Any], listener: Listener
) -> PlannedRun:
    job = dict(options)
    kind = "module" if job.pop("module") else "script"
    job[kind] = path_text("script", script)
    return plan_run(topology, job, listener, usual_workers=0)


def _plan_from_python(topology: Source, program: Program, options: Options) -> PlannedRun:
    given = checked_keywords(options, Options.__annotations__)
    return plan_run(topology, {**given, "program": program}, PYTHON, usual_workers=AUTO)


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
        PYTHON.on_warning(warning)
    return result
