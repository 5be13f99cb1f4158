"""A checked drill, ready to run."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.orchestrator.drill.places import places_matching
from fabriclab.orchestrator.drill.schema import HEALTHY, DrillFile, Expect
from fabriclab.orchestrator.faults.entries import parse_fault
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.model import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.jobs.options import beside, options_from
from fabriclab.orchestrator.run.deaths import Death, read_deaths
from fabriclab.orchestrator.run.job import build_job
from fabriclab.orchestrator.run.launch import AUTO, Run, RunOptions
from fabriclab.orchestrator.run.request import JobRequest, Spelling
from fabriclab.orchestrator.topology.load import load_topology, without_faults


@dataclass
class Amendments:
    """What a command adds to every drill. A seed or time limit of None leaves the file's."""

    options: RunOptions
    spell: Spelling = str
    changes: Sequence[tuple[str, Document]] = ()
    faults: Sequence[Document] = ()
    job: Mapping[str, Any] = field(default_factory=dict)
    # In place of the drill's own.
    topology: Document | None = None


@dataclass
class Drill:
    name: str
    run: Run
    expect: Expect
    # Those that nobody scheduled, from an exported job.
    deaths: Sequence[Death] = ()
    expect_as_written: Mapping[str, Any] = field(default_factory=dict)
    # The names that `expect.diagnosis.where` stands for.
    places: Collection[str] = ()

    def without_faults(self) -> Run:
        run = self.run
        # Packed is faster, and gives the same times. A user's code keeps the guard of its own processes.
        options = run.options if run.job.runs_user_code else replace(run.options, workers=AUTO)
        return Run(without_faults(run.topology), run.job, replace(options, verbosity=0), str)


def read_drills(name: str, amendments: Amendments) -> list[Drill]:
    """A file, a bundled name, or a folder of files."""
    if os.path.isdir(name) and name.lower() not in catalog.drills():  # noqa: PTH112
        paths = sorted(path for path in Path(name).iterdir() if path.suffix.lower() in (".yaml", ".yml"))
        if not paths:
            raise ConfigError(f"{name}: has no .yaml file; name a drill")
    else:
        paths = [catalog.find_drill(name)]
    return [load_drill(path.stem, read_yaml(path, "dead-plane"), path.parent, amendments) for path in paths]


def load_drill(name: str, document: Document, folder: Path, amendments: Amendments) -> Drill:
    """Paths in the document lead from `folder`."""
    keys = validate(DrillFile, document)
    if keys.expect.ok and keys.expect.error:
        raise document.error(("expect", "error"), "contradicts 'ok: true'; keep one")
    changes = [(key, document.part("set", key)) for key in keys.set]
    faults = [
        parse_fault(fault, document.origin(("faults", index)))
        if isinstance(fault, str)
        else document.part("faults", index)
        for index, fault in enumerate(keys.faults)
    ]
    source = amendments.topology or _topology_source(document, folder)
    topology = load_topology(source, [*changes, *amendments.changes], [*faults, *amendments.faults])
    if isinstance(source, Document) and not amendments.topology:
        topology.name = name
    own = {
        key: value
        for key in ("seed", "time_limit")
        if (value := getattr(keys, key)) is not None and getattr(amendments.options, key) is None
    }

    def spell(key: str) -> str:
        if key in amendments.job or (key in RunOptions.__annotations__ and key not in own):
            return amendments.spell(key)
        return str(document.error((key,) if key in document.data else ("job", key), ""))

    job = build_job(JobRequest(**_job_keys(keys, document, folder, amendments.job)), topology, spell)
    names = [each.name.lower() for each in job.tenants]
    for wanted in keys.expect.jobs:
        if wanted.lower() not in names:
            raise document.error(
                ("expect", "jobs", wanted), f"there is no such job; {suggest(wanted, names)}"
            )
    with document.at("deaths"):
        deaths = read_deaths(keys.deaths, topology.wiring.devices)
    with document.at("expect", "diagnosis", "where"):
        where = keys.expect.diagnosis.where if keys.expect.diagnosis else None
        places = () if where is None else places_matching(topology, where)
        if places and keys.expect.diagnosis.cause == HEALTHY:
            raise ConfigError(f"contradicts 'cause: {HEALTHY}'; keep one")
    run = Run(topology, job, replace(amendments.options, **own), spell)
    return Drill(name, run, keys.expect, deaths, document.data.get("expect") or {}, places)


def _topology_source(document: Document, folder: Path) -> Document | Path:
    written = document.data["topology"]
    if isinstance(written, dict):
        return document.part("topology")
    with document.at("topology"):
        if not isinstance(written, str):
            raise ConfigError("expected a bundled name such as upn512, a path, or the keys of a topology")
        if os.path.isfile(folder / written):  # noqa: PTH113
            return folder / written
        if written.lower() in catalog.topologies():
            return catalog.topologies()[written.lower()]
        return beside(folder, str(catalog.find_topology(written)))


def _job_keys(
    keys: DrillFile, document: Document, folder: Path, amended: Mapping[str, Any]
) -> dict[str, Any]:
    job = {key: value for key, value in keys.given().items() if key in ("ranks", "spares")} | keys.job.given()
    job = options_from(job, document, ("job",), folder)
    return {**job, **amended, "params": {**job["params"], **amended.get("params", {})}}
