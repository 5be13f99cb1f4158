"""Writes a run folder, and reads one back as a run to repeat. docs/records.md describes the files."""

from __future__ import annotations

import json
import os
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.core.leniency import lenient
from fabriclab.core.parsing import Spelling, option
from fabriclab.core.units import US
from fabriclab.model.counters import COUNTED_BY_FLOWS, Counters
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import JOB_OPTIONS, as_job_options
from fabriclab.model.settings import UserController
from fabriclab.nodes.job_kinds.user_code import FunctionProgram
from fabriclab.numerics import values
from fabriclab.orchestrator.control.crashes import Death, read_deaths
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.files.text import read_bytes, read_verbatim
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.writing import as_yaml, require_unused, whole_folder
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.jobs.job_file import JobDocument, read_job_file
from fabriclab.orchestrator.jobs.schema import JobFile
from fabriclab.orchestrator.jobs.script_runs import as_replay
from fabriclab.orchestrator.records import earlier
from fabriclab.orchestrator.records.jobs import (
    JOBS,
    PARAMS,
    PICKLE,
    folder_of,
    is_path,
    lone_params,
    save_jobs,
    save_topology,
)
from fabriclab.orchestrator.records.matching import Ending
from fabriclab.orchestrator.records.packing import packed_path, read_packed, write_packed_if_large
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.launch import AUTO, Run, RunOptions
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.topology.loading.layers import Recorded, copied_controller
from fabriclab.orchestrator.topology.loading.load import Topology, changed_topology, load_topology
from fabriclab.runtime.ipc.handshake import own_version

T = TypeVar("T")

VERSION = 1
_MANIFEST = "run.json"
_OBSERVED = "observed.json"
RESULT = "result.json"
FAULTS = "faults.json"
CAPTURE = "capture.pcapng"
_TOPOLOGY = "topology.yaml"
# The folder that `bench` or `compare` leaves has only this one file.
BENCH = "bench.json"
COMPARE = "compare.json"
_MAX_BYTES = 2**30


# The parameters have a field of their own in the manifest.
_RecordedOptions: Any = msgspec.defstruct(
    "_RecordedOptions",
    [(name, each.recorded_as | None, None) for name, each in JOB_OPTIONS.items() if name != "params"],
    omit_defaults=True,
    forbid_unknown_fields=True,
)


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    fabriclab: str
    python: str
    topology: str
    seed: int
    digest: str | None
    time_limit: str | None
    job: _RecordedOptions
    # These are for people. What is replayed is `params.bin`, which also holds arrays and tuples exactly.
    params: dict[str, Any]
    deaths: list[Death]
    # The copy of the user's congestion controller, which `topology.yaml` names too.
    controller: str | None = None
    fidelity: Fidelity = Fidelity.FULL


def save_run(folder: Path, run: Run, outcome: Outcome, capture: BinaryIO | None = None) -> None:
    result = outcome.result
    with whole_folder(folder, last=_MANIFEST) as draft:
        job_keys = save_jobs(run.job_set, draft)
        topology = save_topology(run.topology.recorded(), draft)
        manifest = _Manifest(
            version=VERSION,
            fabriclab=own_version(),
            python=_python(),
            topology=run.topology.name,
            seed=run.seed,
            digest=result.digest,
            time_limit=run.options.time_limit,
            job=_RecordedOptions(**job_keys),
            params=as_json(lone_params(run.job_set)),
            deaths=outcome.deaths,
            controller=topology["transport"]["congestion"] if run.topology.controller else None,
            fidelity=run.fidelity,
        )
        documents = {
            _MANIFEST: msgspec.to_builtins(manifest, str_keys=True),
            RESULT: as_json(result),
            FAULTS: {
                "version": VERSION,
                "fidelity": result.fidelity,
                "faults": result.faults,
                "timeline": result.timeline,
                "struck": outcome.struck,
            },
        }
        for name, document in documents.items():
            text = json.dumps(document)
            # The result can hold whole tensors, so it is not indented.
            if name != RESULT:
                text = msgspec.json.format(text, indent=1)
            (draft / name).write_text(text + "\n")
        # Only a run of flows can have so many devices that these two need packing.
        write = Path.write_bytes if run.fidelity.has_frames else write_packed_if_large
        write(draft / _OBSERVED, msgspec.json.encode(outcome.observation))
        write(draft / "counters.json", _counters_as_json(outcome, run.fidelity))
        (draft / "log.jsonl").write_text(_log_as_text(outcome))
        (draft / _TOPOLOGY).write_text(as_yaml(topology), encoding="utf-8")
        if manifest.params:
            (draft / PARAMS).write_bytes(run.job_set.jobs[0].params)
        if capture:
            copy_capture(capture, draft / CAPTURE)
            outcome.capture = folder / CAPTURE


def _counters_as_json(outcome: Outcome, fidelity: Fidelity) -> bytes:
    names = Counters.__struct_fields__ if fidelity.has_frames else COUNTED_BY_FLOWS
    devices = [
        {"name": each.name} | {name: getattr(each.counters, name) for name in names}
        for each in outcome.devices
    ]
    document = {"version": VERSION, "fidelity": fidelity, "devices": devices}
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def _log_as_text(outcome: Outcome) -> str:
    lines = []
    for time, device, event, fields in outcome.logs:
        line = {"time_us": time / US, "device": device, "event": event, **fields}
        lines.append(json.dumps(line) + "\n")
    return "".join(lines)


def copy_capture(source: BinaryIO, path: Path) -> None:
    source.seek(0)
    with path.open("xb") as target:
        shutil.copyfileobj(source, target)


@dataclass
class Recording:
    run: Run
    deaths: list[Death]
    digest: str | None
    # The version of fabriclab that made it.
    made_by: str
    # How it ended, if that version is another, whose times and digests mean nothing to this one.
    ending: Ending | None


def load_run(folder: Path, options: RunOptions, spell: Spelling) -> Recording:
    """`options` say where to run it. The seed, the time limit and the fidelity are the recorded ones."""
    manifest = read_document(folder, _MANIFEST, _Manifest)
    keys = _read_job_keys(folder, manifest)
    is_lenient = manifest.fabriclab == earlier.FIRST_VERSION
    with lenient(is_lenient):
        topology = _read_topology(folder, manifest)
    with option(f"{folder / _MANIFEST}: deaths"):
        deaths = read_deaths(msgspec.to_builtins(manifest.deaths, str_keys=True), topology.wiring.devices)
    ending = None if manifest.fabriclab == own_version() else read_document(folder, RESULT, Ending)
    if ending and deaths:
        # Another version recorded these crashes, so they cannot be replayed exactly. They become kills.
        with lenient(is_lenient):
            topology = changed_topology(topology, faults=earlier.as_kills(deaths, topology.wiring))
        deaths = []
        # A program that ended its own process may now get that far before it is killed.
        if options.workers == AUTO:
            options = replace(options, workers=ending.processes)
    request = as_job_options(keys)
    if manifest.params:
        request["params"] = _read_params(folder)
    job_set = build_job_set(
        request,
        topology,
        lambda key: f"{folder / _MANIFEST}: job.{key}",
        is_recorded=True,
        fidelity=manifest.fidelity,
    )
    options = replace(options, seed=manifest.seed, time_limit=manifest.time_limit)
    run = Run(topology, as_replay(job_set), options, spell)
    return Recording(
        run=run, deaths=deaths, digest=manifest.digest, made_by=manifest.fabriclab, ending=ending
    )


def _read_job_keys(folder: Path, manifest: _Manifest) -> dict[str, Any]:
    """The job's options, with paths that lead into the folder, and with its function or job file loaded."""
    keys: dict[str, Any] = msgspec.to_builtins(manifest.job)
    for key, value in keys.items():
        if key == "program" and value == PICKLE:
            keys[key] = _read_function(folder, manifest)
        elif is_path(key, value):
            keys[key] = folder / value
    if "job" in keys:
        keys["job"] = _read_jobs(folder, manifest)
    return keys


def _read_topology(folder: Path, manifest: _Manifest) -> Topology:
    document = read_yaml(folder / _TOPOLOGY)
    controller = copied_controller(document.data) if manifest.fabriclab == earlier.FIRST_VERSION else None
    if manifest.controller:
        path = folder / manifest.controller
        controller = UserController(str(path), read_python(path)[0])
    topology = load_topology(Recorded(document, controller), name=manifest.topology)
    if topology.controller and not controller:
        raise document.error(("transport", "congestion"), f"{_MANIFEST} lists no controller; restore the two")
    return topology


def _read_function(folder: Path, manifest: _Manifest) -> FunctionProgram:
    if manifest.python != _python():
        raise ConfigError(
            f"{folder / PICKLE}: is a function of Python {manifest.python}; replay it with that"
        )
    return FunctionProgram("main", read_bytes(folder / PICKLE, _MAX_BYTES))


def _read_jobs(folder: Path, manifest: _Manifest) -> JobDocument:
    """The job file, with what YAML cannot hold put back: functions, and the exact parameters."""
    source = read_job_file(folder / JOBS, "job")
    for number, entry in enumerate(validate(JobFile, source.document).jobs):
        job_folder = folder / folder_of(number)
        written = source.document.data["jobs"][number]
        if str(entry.program).endswith(PICKLE):
            written["program"] = _read_function(job_folder, manifest)
        if entry.params:
            written["params"] = _read_params(job_folder)
    return source


def read_observation(folder: Path) -> Observation:
    if any(os.path.exists(folder / name) for name in (BENCH, COMPARE)):  # noqa: PTH110
        raise ConfigError(f"{folder}: holds a sweep's figures, and no run; repeat one row with run --out")
    observation = read_document(folder, _OBSERVED, Observation)
    if problem := observation.inconsistency():
        raise ConfigError(
            f"{folder / _OBSERVED}: is damaged ({problem}); restore it, or record the run again"
        )
    return observation


def save_document(folder: Path, name: str, document: dict[str, Any]) -> None:
    """Makes a folder that holds only this document."""
    with whole_folder(folder, last=name) as draft:
        (draft / name).write_text(json.dumps(document, allow_nan=False) + "\n")


def read_document(folder: Path, name: str, kind: type[T]) -> T:
    path = folder / name
    text: str | bytes
    if path.is_file():
        text = read_verbatim(path, _MAX_BYTES)
    elif packed_path(path).is_file():
        path = packed_path(path)
        text = read_packed(path, _MAX_BYTES)
    else:
        raise ConfigError(f"{folder}: is not a run folder, since it has no {name}; make one with --out")
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise ConfigError(f"{path}:1: version: this fabriclab reads {VERSION}, not {version}; upgrade it")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path}: is damaged ({error}); restore it, or record the run again") from None


def _read_params(folder: Path) -> dict[str, Any]:
    packed = read_bytes(folder / PARAMS, _MAX_BYTES)
    try:
        return dict(values.unpack(packed))
    except (msgspec.DecodeError, TypeError, ValueError, AttributeError):
        raise ConfigError(f"{folder / PARAMS}: is damaged; restore it, or record the run again") from None


def _python() -> str:
    return "{}.{}".format(*sys.version_info)


def unused_folder(out: str | os.PathLike[str] | None, spell: Spelling) -> Path | None:
    """The folder that `--out` names, once it is known that nothing there would be overwritten."""
    if out is None:
        return None
    folder = Path(str(out))
    with option(spell("out")):
        require_unused(folder)
    return folder
