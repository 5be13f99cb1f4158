"""One incident as a drill: the failures that were standing, where the job was, and the part that broke."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabriclab.core.units import exact_time
from fabriclab.model.fidelity import Fidelity
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.base import SteppedProgram
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, xpus_lost_with
from fabriclab.orchestrator.experiments.availability.states import Placement, StateTimer
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.load import Amendments, load_drill
from fabriclab.orchestrator.experiments.drill.schema import VERSION
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.writing import (
    as_comment,
    as_yaml,
    require_new_file,
    unused_like,
    whole_folder,
    write_file,
)
from fabriclab.orchestrator.records.jobs import lone_params, save_jobs, save_topology, within
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.launch import RunOptions

# The part breaks in the middle of the first, and the others show the state that follows.
_STEPS = 3
# The slowdown may differ by this share from the one that was measured.
_MARGIN = 0.01
_DIGITS = 3


class Stall(NamedTuple):
    """A cut that the job sits out. Both are times."""

    length: int
    timeout: int


def write_incident(
    path: Path,
    timer: StateTimer,
    *,
    standing: Collection[Part],
    placement: Placement,
    new: Part,
    heading: str,
    is_crash: bool = False,
    stall: Stall | None = None,
) -> None:
    """Writes a drill that works from any folder. `heading` says which incident it is, in a line.

    With `is_crash`, nothing breaks, and `new` is the server or xPU whose software crashed.
    With `stall`, the part comes back, and the job's calls wait for as long as they did in the timeline.
    The drill is run here, and what it expects is what happened: the error, or the slowdown within a margin.
    A job's flows or trace go into a new folder beside it.
    """
    require_new_file(path)
    files = unused_like(path.with_suffix(".files"))
    has_files = isinstance(timer.job.program, FlowsProgram | TraceProgram)
    with whole_folder(files, last="") if has_files else contextlib.nullcontext(files) as folder:
        job = _job_keys(timer, placement, folder, files.name)
    fault = _crash_on(new, timer, placement) if is_crash else new.as_fault()
    if stall:
        fault = {
            "flap" if new.kind is PartKind.CABLE else "kill": new.name,
            "duration": exact_time(stall.length),
        }
    standing_faults = [
        {**part.as_fault(), "standing": True} for part in sorted(standing) if is_crash or part != new
    ]
    drill: dict[str, Any] = {
        "version": VERSION,
        "fidelity": Fidelity.FLOW.value,
        "seed": timer.seed,
        "job": job,
        "faults": [*standing_faults, {**fault, "at": exact_time(timer.healthy_step // 2)}],
        "expect": {},
        "topology": save_topology(timer.topology.recorded(), files),
    }
    if stall:
        for network in filter(None, (drill["topology"], drill["topology"].get("scale_up"))):
            network.setdefault("transport", {})["give_up"] = exact_time(stall.timeout)
    expect = _what_happens(as_json(drill), path.parent)
    drill["expect"] = expect
    remarks = [heading]
    if (
        "ok" in expect
        and not (is_crash or stall)
        and timer.unusable({*standing, new}).intersection(placement)
    ):
        remarks.append("Some of the job's xPUs are cut off, but these steps send nothing that needs them.")
    write_file(path, as_comment(*remarks) + as_yaml(as_json(drill)))


def _crash_on(host: Part, timer: StateTimer, placement: Placement) -> dict[str, str]:
    """Ends the process of the first rank whose own xPU is in that host, wherever the rank is now."""
    wiring = timer.topology.wiring
    xpus = xpus_lost_with(wiring, [host])
    rank = next(rank for rank, xpu in enumerate(timer.home) if xpu in xpus)
    return {"restart": wiring.device_name(placement[rank])}


def _job_keys(timer: StateTimer, placement: Placement, folder: Path, shown_as: str) -> dict[str, Any]:
    job = timer.job_on(placement)
    if isinstance(job.program, SteppedProgram):
        job = replace(job, program=replace(job.program, iters=_STEPS))
    job_set = JobSet([job])
    keys = within(shown_as, save_jobs(job_set, folder))
    if params := lone_params(job_set):
        keys["params"] = params
    if placement == timer.home:
        return keys
    # Only a job file can say which xPU each rank is on.
    del keys["ranks"], keys["spares"]
    return {"jobs": [{"name": "job", **keys, "xpus": _as_ranges(placement)}]}


def _as_ranges(xpus: Placement) -> str:
    """Such as `xpu0..7,xpu32..39,xpu16..31`."""
    ranges = []
    for _, run in itertools.groupby(enumerate(xpus), key=lambda each: each[1] - each[0]):
        first, *rest = (xpu for _, xpu in run)
        ranges.append(f"xpu{first}..{rest[-1]}" if rest else f"xpu{first}")
    return ",".join(ranges)


def _what_happens(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """As the keys under `expect`."""
    drill = load_drill("incident", Document.of(keys, "incident"), folder, Amendments(RunOptions(seed=None)))
    outcome = drill.run.execute()
    expect: dict[str, Any] = {}
    if any(fault.fired_us is None for fault in outcome.result.faults):
        # The standing failures have ended the job before the new one comes.
        expect["all_faults_fire"] = False
    if error := outcome.first_error():
        return {"error": type(error).__name__, **expect}
    expect = {"ok": True, **expect}
    if slowdown := DrillReport(drill, outcome, clean=drill.without_faults().execute()).slowdown:
        scale = 10**_DIGITS
        expect["slowdown"] = {
            "min": math.floor(slowdown * (1 - _MARGIN) * scale) / scale,
            "max": math.ceil(slowdown * (1 + _MARGIN) * scale) / scale,
        }
    return expect
