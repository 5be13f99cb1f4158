"""A job as the keys of a file, with copies of the files that it needs."""

from __future__ import annotations

import io
import tokenize
from pathlib import Path
from typing import Any

import msgspec

from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JOB_OPTIONS
from fabriclab.model.trace import Trace
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.job_kinds.flows import FlowsProgram
from fabriclab.nodes.job_kinds.user_code import FunctionProgram
from fabriclab.nodes.program.helper_files import write_helpers
from fabriclab.numerics import values
from fabriclab.orchestrator.files.controllers import write_controller
from fabriclab.orchestrator.files.flows import flows_as_text
from fabriclab.orchestrator.files.python_source import helpers_of
from fabriclab.orchestrator.files.writing import as_yaml, unused_like, whole_folder, write_file
from fabriclab.orchestrator.jobs.schema import VERSION
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.traces.stored import as_stored

PICKLE = "program.pickle"
PARAMS = "params.bin"
JOBS = "jobs.yaml"
_FLOWS = "flows.csv"
_TRACE = "trace.json"
_CODE = "code"


def save_jobs(job_set: JobSet, folder: Path) -> dict[str, Any]:
    """The options that make these jobs again, less a lone job's parameters. Paths lead from `folder`."""
    if job := job_set.lone_job:
        return _save_job(job, folder)
    entries = []
    for number, job in enumerate(job_set.jobs):
        own_folder = folder / folder_of(number)
        own_folder.mkdir(parents=True, exist_ok=True)
        keys = within(folder_of(number), _save_job(job, own_folder))
        del keys["ranks"]
        if params := values.unpack(job.params):
            keys["params"] = as_json(params)
            (own_folder / PARAMS).write_bytes(job.params)
        elif not any(own_folder.iterdir()):
            own_folder.rmdir()
        entries.append({"name": job.name, **keys, **place_of(job)})
    document = {"version": VERSION, "isolation": job_set.isolated, "jobs": entries}
    (folder / JOBS).write_text(as_yaml(document), encoding="utf-8")
    return {"job": JOBS}


def _save_job(job: Job, folder: Path) -> dict[str, Any]:
    options = {key: _saved(value, folder) for key, value in job.program.options().items()}
    return options | job.race_options() | {"ranks": job.ranks, "spares": job.spares}


def _saved(value: object, folder: Path) -> object:
    """An option's value as a key can hold it. A file's contents are written out, and give way to a path."""
    match value:
        case SourceFile():
            return save_source(value, folder)
        case FlowsProgram():
            (folder / _FLOWS).write_text(flows_as_text(value.flows))
            return _FLOWS
        case Trace():
            (folder / _TRACE).write_bytes(as_stored(value))
            return _TRACE
        case FunctionProgram():
            (folder / PICKLE).write_bytes(value.pickled)
            return PICKLE
        case _:
            return value


def lone_params(job_set: JobSet) -> dict[str, Any]:
    """The parameters that `save_jobs` leaves out."""
    return values.unpack(job_set.lone_job.params) if job_set.lone_job else {}


def folder_of(job: int) -> str:
    return f"job{job}"


def place_of(job: Job) -> dict[str, Any]:
    """The keys of a job file that say where and how a job runs."""
    reserve = msgspec.to_builtins(job.reservation)
    if "bandwidth" in reserve:
        reserve["bandwidth"] = f"{reserve['bandwidth']}bps"
    return {"xpus": list(job.xpus), "background": job.background, "reserve": reserve}


def is_path(key: str, value: Any) -> bool:
    return bool(value) and JOB_OPTIONS[key].is_path(value)


def within(folder: str, keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of a job that was saved in `folder`, as seen from above it."""
    return {key: f"{folder}/{value}" if is_path(key, value) else value for key, value in keys.items()}


def save_topology(topology: Recorded, folder: Path, shown_as: str = "") -> dict[str, Any]:
    """Gives the topology's keys. A user's controller is copied into `folder`/code, and they name the copy.

    Save the job's files first, so that the controller takes a name that they leave free.

    `shown_as` is what the file that will hold the keys calls `folder`, if it lies elsewhere.
    """
    keys: dict[str, Any] = as_json(topology.document.data)
    if topology.controller:
        copy = write_controller(topology.controller, folder / _CODE)
        keys["transport"]["congestion"] = str(shown_as / copy.relative_to(folder))
    return keys


def write_topology(path: Path, heading: str, topology: Recorded) -> None:
    """Writes a file that works from any folder. A controller goes into a new folder beside it."""
    keys = as_json(topology.document.data)
    if topology.controller:
        files = unused_like(path.with_suffix(".files"))
        with whole_folder(files, last="") as draft:
            keys = save_topology(topology, draft, files.name)
    write_file(path, heading + as_yaml(keys))


def save_source(file: SourceFile, folder: Path) -> str:
    """Saves the text that was run, and the files beside it that it imports. Gives the path of the copy."""
    name = Path(file.path).name
    code_folder = folder / _CODE
    encoding, _ = tokenize.detect_encoding(io.BytesIO(file.source.encode()).readline)
    helpers = helpers_of(file) if file.helpers is None else file.helpers
    write_helpers({**helpers, name: file.source.encode(encoding)}, code_folder)
    return f"{code_folder.name}/{name}"
