"""The jobs of a job file, checked and admitted before anything is launched."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job import Reservation
from fabriclab.model.job_options import JobOptions, as_job_options, is_msccl_file
from fabriclab.nodes.job import Job, JobSet
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.jobs.allocation import allocate
from fabriclab.orchestrator.jobs.file_options import options_from
from fabriclab.orchestrator.jobs.msccl import ranks_of_algorithm
from fabriclab.orchestrator.jobs.reservations import Refused, reserve
from fabriclab.orchestrator.jobs.schema import JobEntry, JobFile, JobKeys
from fabriclab.orchestrator.topology.loading.load import Topology

# Makes one job from its options, its xPUs, and how many of those are spares, for a fidelity.
Builder = Callable[[JobOptions, list[int], int, Spelling, Fidelity], Job]

_MAX_JOBS = 1024
_SMALLEST_FILE = "'jobs: [{name: a, workload: moe}]'"


class JobDocument(NamedTuple):
    document: Document
    # The folder that its paths lead from.
    folder: Path


def read_job_file(source: object, origin: str) -> JobDocument:
    """From a path, or from the file's keys as a dict. `origin` names the option in errors."""
    if isinstance(source, JobDocument):
        return source
    if isinstance(source, Mapping):
        return JobDocument(Document.of(source, origin), Path())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"{origin}: expected a path or a dict, not {source!r:.60}")
    try:
        return JobDocument(read_yaml(Path(source)), Path(source).parent)
    except ConfigError as error:
        # The reader suggests starting from a bundled file, but none of those is a job file.
        raise ConfigError(re.sub(r"the output of 'fabriclab show \w+'", _SMALLEST_FILE, str(error))) from None


def load_jobs(
    source: JobDocument,
    topology: Topology,
    usable_xpus: int,
    build: Builder,
    fidelity: Fidelity | None = None,
) -> JobSet:
    """A job that names no xPUs gets some of the first `usable_xpus`. A `fidelity` overrules the file's."""
    document = source.document
    keys = validate(JobFile, document)
    _check_list(keys.jobs, document)
    written = _fidelity_of(keys, document)
    fidelity = fidelity or written
    entries = [_with_ranks(entry, number, source, topology) for number, entry in enumerate(keys.jobs)]
    allocations = allocate(entries, document, topology.wiring, usable_xpus)
    jobs = []
    for number, (entry, allocation) in enumerate(zip(keys.jobs, allocations, strict=True)):
        options = _options_of(entry, number, source)
        job = build(options, allocation.xpus, allocation.spares, partial(_spell, document, number), fidelity)
        if job.program.is_endless and not entry.background:
            raise document.error(("jobs", number, "iters"), "0 never ends; use more, or background: true")
        reservation = Reservation(**entry.reserve.given())
        jobs.append(replace(job, name=entry.name, background=entry.background, reservation=reservation))
    job_set = JobSet(jobs, is_job_file=True, isolated=keys.isolation, fidelity=fidelity)
    try:
        reserve(topology, job_set)
    except Refused as refusal:
        raise document.error(("jobs", refusal.job, "reserve", refusal.key), str(refusal)) from None
    return job_set


def _with_ranks(entry: JobEntry, number: int, source: JobDocument, topology: Topology) -> JobEntry:
    """A job that asks for no xPUs gets as many as its MSCCL file is for, and not an even share."""
    if entry.ranks is not None or entry.xpus is not None or not is_msccl_file(entry.given().get("algo")):
        return entry
    algo = _options_of(entry, number, source).get("algo")
    ranks = ranks_of_algorithm(algo, topology, partial(_spell, source.document, number))
    sized: JobEntry = entry.model_copy(update={"ranks": ranks})
    return sized


def _fidelity_of(keys: JobFile, document: Document) -> Fidelity:
    fidelity: Fidelity | None = keys.fidelity
    for number, entry in enumerate(keys.jobs):
        fidelity = fidelity or entry.fidelity
        if entry.fidelity not in (None, fidelity):
            problem = f"the file also asks for {fidelity}, and its jobs share one fabric; keep one"
            raise document.error(("jobs", number, "fidelity"), problem)
    return fidelity or Fidelity.FULL


def _options_of(entry: JobEntry, number: int, source: JobDocument) -> JobOptions:
    given = {key: value for key, value in entry.given().items() if key in JobKeys.model_fields}
    options = as_job_options(options_from(given, source.document, ("jobs", number), source.folder))
    # A collective or a workload in the background goes on for as long as the foreground does.
    has_iters = not (options.get("program") or options.get("flows"))
    if entry.background and has_iters and options.get("iters") is None:
        options["iters"] = 0
    return options


def _spell(document: Document, number: int, key: str) -> str:
    """How an error names a job's key: by the file, the line and the path to it."""
    if key == "params" and "param" in document.data["jobs"][number]:
        key = "param"
    return str(document.error(("jobs", number, key), ""))


def _check_list(entries: list[JobEntry], document: Document) -> None:
    if not 0 < len(entries) <= _MAX_JOBS:
        raise document.error(("jobs",), f"list 1 to {_MAX_JOBS:,} jobs, such as {{name: a, workload: moe}}")
    if all(entry.background for entry in entries):
        raise document.error(("jobs",), "all are in the background, so none would end; add one that is not")
    names = [entry.name.lower() for entry in entries]
    for number, name in enumerate(names):
        if names.index(name) < number:
            raise document.error(("jobs", number, "name"), f"an earlier job is called '{name}'; rename one")
