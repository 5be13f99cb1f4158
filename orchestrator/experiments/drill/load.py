"""A checked drill, ready to run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.leniency import lenient
from fabriclab.core.parsing import Spelling
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import as_job_options
from fabriclab.orchestrator.control.crashes import Death, read_deaths
from fabriclab.orchestrator.experiments.drill.checkable import require_checkable
from fabriclab.orchestrator.experiments.drill.places import places_matching
from fabriclab.orchestrator.experiments.drill.rollout_checks import require_known_devices
from fabriclab.orchestrator.experiments.drill.schema import HEALTHY, DrillFile, Expect
from fabriclab.orchestrator.files import catalog, kinds
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.paths import find_file, shown
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.jobs.file_options import beside, options_from
from fabriclab.orchestrator.jobs.job_file import JobDocument
from fabriclab.orchestrator.records import earlier
from fabriclab.orchestrator.run.launch import AUTO, Run, RunOptions
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.firmware.images import embed_image
from fabriclab.orchestrator.topology.loading.layers import Placed, Recorded, copied_controller
from fabriclab.orchestrator.topology.loading.load import changed_topology, load_topology, without_faults
from fabriclab.runtime.ipc.handshake import own_version

# Each of these compares the run with one that has no faults, or is about a fault.
_NEED_A_FAULT = ("slowdown", "same_results", "recovery", "rollout")


@dataclass
class Amendments:
    """What a command adds to every drill. A seed or time limit of None leaves the file's."""

    options: RunOptions
    spell: Spelling = str
    changes: Sequence[tuple[str, Document]] = ()
    faults: Sequence[Document] = ()
    job: Mapping[str, Any] = field(default_factory=dict)
    # It overrules the file's.
    fidelity: Fidelity | None = None
    # A cluster's topology, which takes the place of the drill's own.
    topology: Recorded | None = None
    # Whether faults may come from outside the drill, as a cluster's live ones do.
    has_live_faults: bool = False


@dataclass
class Drill:
    name: str
    run: Run
    expect: Expect
    # The crashes of workers that no fault scheduled. Only a drill that was exported from a cluster has any.
    deaths: Sequence[Death] = ()
    expect_as_written: Mapping[str, Any] = field(default_factory=dict)
    # The names that `expect.diagnosis.where` stands for.
    places: Collection[str] = ()

    def without_faults(self) -> Run:
        run = self.run
        # Fewer processes are faster, and give the same times. A user's code stays in workers, though,
        # since only there can a rank that never awaits be stopped.
        options = run.options if run.job_set.runs_user_code else replace(run.options, workers=AUTO)
        return Run(without_faults(run.topology), run.job_set, replace(options, verbosity=0), str)


def read_drills(name: str, amendments: Amendments) -> list[Drill]:
    """A file, a bundled name, or a folder of files."""
    return [_read_drill(path, _name_of(path, name), amendments) for path in catalog.find_drills(name)]


def _name_of(path: Path, asked: str) -> str:
    if asked.lower() in catalog.drills() and not catalog.is_bundled(path.parent):
        # It took the place of a bundled drill, so every output shows its path.
        return f"./{path}"
    if path != Path(asked) and path.is_relative_to(asked):
        return str(path.relative_to(asked).with_suffix(""))
    return path.stem


def _read_drill(path: Path, name: str, amendments: Amendments) -> Drill:
    document = read_yaml(path, "dead-plane")
    writer = earlier.writer_of(path)
    if writer == own_version():
        writer = None
    if writer:
        earlier.mend_drill(document, writer)
    with lenient(writer == earlier.FIRST_VERSION):
        drill = load_drill(name, document, path.parent, amendments, writer)
    _require_a_fault_to_measure(drill, document, amendments)
    return drill


def drill_from_keys(keys: Mapping[str, Any], amendments: Amendments) -> Drill:
    """A drill that Python gave as a dict. Its paths lead from the current folder."""
    document = Document.of(keys, "drill")
    drill = load_drill("drill", document, Path(), amendments)
    _require_a_fault_to_measure(drill, document, amendments)
    return drill


def _require_a_fault_to_measure(drill: Drill, document: Document, amendments: Amendments) -> None:
    if drill.run.topology.faults or drill.deaths or amendments.has_live_faults:
        return
    for key in _NEED_A_FAULT:
        if getattr(drill.expect, key):
            problem = "measures what a fault does, and there is none; add one, or leave it out"
            raise document.error(("expect", key), problem)


def load_drill(
    name: str, document: Document, folder: Path, amendments: Amendments, writer: str | None = None
) -> Drill:
    """Paths in the document lead from `folder`. `writer` is the other version that wrote it, if one did."""
    keys = validate(DrillFile, document)
    if keys.expect.ok and keys.expect.error:
        raise document.error(("expect", "error"), "contradicts 'ok: true'; keep one")
    changes = [(key, Placed(document.part("set", key), folder)) for key in keys.set]
    faults = [
        parse_fault(fault, document.origin(("faults", index)))
        if isinstance(fault, str)
        else document.part("faults", index)
        for index, fault in enumerate(keys.faults)
    ]
    for fault in faults:
        embed_image(fault.data, fault, (), [folder, Path()])
    source = amendments.topology or _topology_source(document, folder, writer)
    is_written_in_the_drill = isinstance(source, Placed | Recorded) and not amendments.topology
    topology = load_topology(
        source,
        [*changes, *amendments.changes],
        [*faults, *amendments.faults],
        name=name if is_written_in_the_drill else None,
    )
    if isinstance(source, Recorded) and source.controller is topology.controller and not amendments.topology:
        copied = ("topology", "transport", "congestion_source")
        note = str(document.error(copied, f"this text is run, as fabriclab {writer} recorded it"))
        topology = replace(topology, notes=[*topology.notes, note])
    with document.at("deaths"):
        deaths = read_deaths(keys.deaths, topology.wiring.devices)
    if writer and deaths:
        topology = changed_topology(topology, faults=earlier.as_kills(deaths, topology.wiring))
        deaths = []
    own = {
        key: value
        for key in ("seed", "time_limit")
        if (value := getattr(keys, key)) is not None and getattr(amendments.options, key) is None
    }

    def spell(key: str) -> str:
        if key == "fidelity" and not amendments.fidelity:
            return str(document.error((key,), ""))
        if key in amendments.job or (key in RunOptions.__annotations__ and key not in own):
            return amendments.spell(key)
        return str(document.error((key,) if key in document.data else ("job", key), ""))

    request = as_job_options(_job_keys(keys, document, folder, amendments.job))
    notes = list(topology.notes)
    if not amendments.topology and isinstance(source, Path):
        notes += _found_in_current_folder(document, ("topology",), source, folder)
    for key, value in request.items():
        if isinstance(value, Path) and key not in amendments.job:
            notes += _found_in_current_folder(document, ("job", key), value, folder)
    topology = replace(topology, notes=notes)
    job_set = build_job_set(
        request,
        topology,
        spell,
        is_recorded=writer is not None,
        fidelity=amendments.fidelity or keys.fidelity or keys.job.fidelity,
    )
    names = [each.name.lower() for each in job_set.jobs]
    for wanted in keys.expect.jobs:
        if wanted.lower() not in names:
            raise document.error(
                ("expect", "jobs", wanted), f"there is no such job; {suggest(wanted, names)}"
            )
    with document.at("expect", "diagnosis", "where"):
        where = keys.expect.diagnosis.where if keys.expect.diagnosis else None
        places = () if where is None else places_matching(topology, where)
        if places and keys.expect.diagnosis.cause == HEALTHY:
            raise ConfigError(f"contradicts 'cause: {HEALTHY}'; keep one")
    run = Run(topology, job_set, replace(amendments.options, is_deadline=True, **own), spell)
    require_checkable(keys, document, run)
    if keys.expect.rollout:
        require_known_devices(keys.expect.rollout, topology.wiring, document)
    return Drill(
        name=name,
        run=run,
        expect=keys.expect,
        deaths=deaths,
        expect_as_written=document.data.get("expect") or {},
        places=places,
    )


def _topology_source(document: Document, folder: Path, writer: str | None) -> Placed | Recorded | Path:
    written = document.data["topology"]
    if isinstance(written, dict):
        # The first version's drills hold the text of the controller that ran, and came with no file of it.
        controller = copied_controller(written) if writer == earlier.FIRST_VERSION else None
        if controller and not find_file(controller.path, [folder]):
            return Recorded(document.part("topology"), controller)
        return Placed(document.part("topology"), folder)
    with document.at("topology"):
        if not isinstance(written, str):
            raise ConfigError("expected a bundled name such as upn512, a path, or the keys of a topology")
        found = catalog.look_up(written, catalog.topologies(), [folder], kinds.is_topology)
        return found or beside(folder, str(catalog.find_topology(written)))


def _found_in_current_folder(document: Document, key: KeyPath, path: Path, folder: Path) -> list[str]:
    """A warning, if the drill's own folder lacks a file, and the drill so depends on where it is run."""
    if path.is_absolute() or path.is_relative_to(folder):
        return []
    return [str(document.error(key, f"there is no {folder / path}, so {shown(path)} is used"))]


def _job_keys(
    keys: DrillFile, document: Document, folder: Path, amended: Mapping[str, Any]
) -> dict[str, Any]:
    job = keys.job.given()
    for key in keys.given().keys() & {"ranks", "spares", "spare_servers", "races", "schedule", "fidelity"}:
        outside = getattr(keys, key)
        if str(job.setdefault(key, outside)).strip() != str(outside).strip():
            problem = f"contradicts '{key}: {outside}' at {document.origin((key,))}; keep one"
            raise document.error(("job", key), problem)
    in_place: dict[str, Any] = {}
    if isinstance(job.get("job"), dict) and "jobs" in document.data["job"]:
        del job["job"]
        in_place["job"] = JobDocument(document.section("job"), folder)
    job = options_from(job, document, ("job",), folder) | in_place
    return {**job, **amended, "params": {**job["params"], **amended.get("params", {})}}
