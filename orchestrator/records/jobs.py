"""A job as the keys of a file, with copies of the files that it needs."""

from __future__ import annotations

import io
import tokenize
from pathlib import Path
from typing import Any

import msgspec

from fabriclab.model.job import (
    CollectiveProgram,
    FileProgram,
    FlowsProgram,
    FunctionProgram,
    Job,
    Moe,
    ScriptProgram,
    SharedProgram,
    Stepped,
    Tenant,
    WorkloadProgram,
)
from fabriclab.model.job_options import JOB_OPTIONS
from fabriclab.nodes.collectives.choice import REDUCING, ROOTED
from fabriclab.nodes.program.helper_files import write_helpers
from fabriclab.numerics import values
from fabriclab.numerics.dtypes import item_size, parse_dtype
from fabriclab.orchestrator.files.controllers import write_controller
from fabriclab.orchestrator.files.flows import flows_as_text
from fabriclab.orchestrator.files.python_source import helpers_of
from fabriclab.orchestrator.files.writing import as_yaml, unused_like, whole_folder, write_file
from fabriclab.orchestrator.jobs import scripts
from fabriclab.orchestrator.jobs.schema import VERSION
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.topology.loading.layers import Recorded

PICKLE = "program.pickle"
PARAMS = "params.bin"
JOBS = "jobs.yaml"
_CODE = "code"


def save_job(job: Job, folder: Path) -> dict[str, Any]:
    """The keys, less the parameters. Paths in them lead from `folder`."""
    program = job.program
    keys = dict[str, Any]()
    if isinstance(program, SharedProgram):
        return _save_several(program, folder)
    if isinstance(program, Stepped):
        keys = options_of(job)
    elif isinstance(program, FlowsProgram):
        (folder / "flows.csv").write_text(flows_as_text(program.flows))
        keys["flows"] = "flows.csv"
    elif isinstance(program, FunctionProgram):
        (folder / PICKLE).write_bytes(program.pickled)
        keys["program"] = PICKLE
    elif isinstance(program, ScriptProgram):
        keys = scripts.options_of(program)
    if job.file:
        key = "script" if job.runs_scripts else "algo" if keys else "program"
        keys[key] = save_source(job.file, folder)
    return keys | {"ranks": job.ranks, "spares": job.spares}


def _save_several(program: SharedProgram, folder: Path) -> dict[str, Any]:
    entries = []
    for number, tenant in enumerate(program.tenants):
        home = folder / folder_of(number)
        home.mkdir(parents=True, exist_ok=True)
        keys = within(folder_of(number), save_job(tenant.job, home))
        del keys["ranks"]
        if params := values.unpack(tenant.job.params):
            keys["params"] = as_json(params)
            (home / PARAMS).write_bytes(tenant.job.params)
        elif not any(home.iterdir()):
            home.rmdir()
        entries.append({"name": tenant.name, **keys, **place_of(tenant)})
    document = {"version": VERSION, "isolation": program.isolated, "jobs": entries}
    (folder / JOBS).write_text(as_yaml(document), encoding="utf-8")
    return {"job": JOBS}


def folder_of(job: int) -> str:
    return f"job{job}"


def place_of(tenant: Tenant) -> dict[str, Any]:
    """The keys of a job file that say where and how a job runs."""
    reserve = msgspec.to_builtins(tenant.reservation)
    reserve |= {"bandwidth": f"{reserve['bandwidth']}bps"} if "bandwidth" in reserve else {}
    return {"xpus": list(tenant.xpus), "background": tenant.background, "reserve": reserve}


def is_path(key: str, value: Any) -> bool:
    return bool(value) and JOB_OPTIONS[key].is_path(value)


def within(folder: str, keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of a job that was saved in `folder`, as seen from above it."""
    return {key: f"{folder}/{value}" if is_path(key, value) else value for key, value in keys.items()}


def options_of(job: Job) -> dict[str, Any]:
    """Those that, with its parameters, make this collective or workload again."""
    program = job.program
    if isinstance(program, CollectiveProgram):
        keys: dict[str, Any] = {"collective": program.collective}
        if program.collective != "barrier":
            keys |= {"size": program.size, "dtype": program.dtype}
        if program.collective in REDUCING:
            keys["op"] = program.op
        if program.collective in ROOTED:
            keys["root"] = program.root
        return keys | {"algo": program.algo, "iters": program.iters}
    assert isinstance(program, WorkloadProgram)
    work = program.work
    keys = {key: getattr(work, key, None) for key in ("size", "dtype", "root")}
    if isinstance(work, Moe) and "tokens" not in map(str.lower, values.unpack(job.params)):
        keys["size"] = work.tokens * work.hidden * item_size(parse_dtype(work.dtype))
    keys = {"workload": program.name, **keys, "algo": program.algo, "iters": program.iters}
    return {key: value for key, value in keys.items() if value is not None}


def save_topology(topology: Recorded, folder: Path, shown_as: str = "") -> dict[str, Any]:
    """Its keys. Its controller is copied into `folder`'s `code`, after the job's files, and they name that.

    `shown_as` is what the file that will hold the keys calls `folder`, if it lies elsewhere.
    """
    keys: dict[str, Any] = as_json(topology.document.data)
    if topology.controller:
        copy = write_controller(topology.controller, folder / _CODE)
        keys["transport"]["congestion"] = str(shown_as / copy.relative_to(folder))
    return keys


def write_topology(path: Path, heading: str, topology: Recorded) -> None:
    """As a file that works from any folder. A controller goes into a new folder beside it."""
    keys = as_json(topology.document.data)
    if topology.controller:
        files = unused_like(path.with_suffix(".files"))
        with whole_folder(files, last="") as draft:
            keys = save_topology(topology, draft, files.name)
    write_file(path, heading + as_yaml(keys))


def save_source(file: FileProgram, folder: Path) -> str:
    """The text that was run, and the files beside it that it imports."""
    name = Path(file.path).name
    home = folder / _CODE
    encoding, _ = tokenize.detect_encoding(io.BytesIO(file.source.encode()).readline)
    helpers = helpers_of(file) if file.helpers is None else file.helpers
    write_helpers({**helpers, name: file.source.encode(encoding)}, home)
    return f"{home.name}/{name}"
