"""The jobs of a job file, checked and admitted before anything is launched."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.job import Job, Reservation, SharedProgram, Stepped, Tenant
from fabriclab.model.job_options import JobOptions, as_job_options
from fabriclab.numerics import values
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.jobs.allocation import allocate
from fabriclab.orchestrator.jobs.options import options_from
from fabriclab.orchestrator.jobs.reservations import Refused, reserve
from fabriclab.orchestrator.jobs.schema import JobEntry, JobFile, JobKeys
from fabriclab.orchestrator.topology.loading.load import Topology

# Makes one job from its request, the xPUs of its ranks, and its number of spares.
Builder = Callable[[JobOptions, Sequence[int], int, Spelling], Job]

_MAX_JOBS = 1024
_LEAST_FILE = "'jobs: [{name: a, workload: moe}]'"


class JobDocument(NamedTuple):
    document: Document
    # Its paths lead from here.
    folder: Path


def read_job_file(source: object, origin: str) -> JobDocument:
    if isinstance(source, JobDocument):
        return source
    if isinstance(source, Mapping):
        return JobDocument(Document.of(source, origin), Path())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"{origin}: expected a path or a dict, not {source!r:.60}")
    try:
        return JobDocument(read_yaml(Path(source)), Path(source).parent)
    except ConfigError as error:
        # No bundled file is a job file.
        raise ConfigError(re.sub(r"the output of 'fabriclab show \w+'", _LEAST_FILE, str(error))) from None


def load_jobs(source: JobDocument, topology: Topology, usable: int, build: Builder) -> Job:
    """A job that gives a count gets xPUs from the first `usable`."""
    document, folder = source
    keys = validate(JobFile, document)
    _check_list(keys.jobs, document)
    tenants = []
    places = allocate(keys.jobs, document, topology.wiring, usable)
    for number, (entry, (xpus, spares)) in enumerate(zip(keys.jobs, places, strict=True)):
        given = {key: value for key, value in entry.given().items() if key in JobKeys.model_fields}
        request = as_job_options(options_from(given, document, ("jobs", number), folder))
        if (
            entry.background
            and request.get("iters") is None
            and not (request.get("program") or request.get("flows"))
        ):
            request["iters"] = 0
        job = build(request, xpus[: len(xpus) - spares], spares, partial(_spell, document, number))
        if isinstance(job.program, Stepped) and job.is_endless and not entry.background:
            raise document.error(("jobs", number, "iters"), "0 never ends; use more, or background: true")
        reservation = Reservation(**entry.reserve.given())
        tenants.append(Tenant(entry.name, job, xpus, entry.background, reservation))
    ranks = sum(each.job.ranks for each in tenants if not each.background)
    whole = Job(SharedProgram(tenants, keys.isolation), ranks, values.pack({}))
    try:
        reserve(topology, whole)
    except Refused as refusal:
        raise document.error(("jobs", refusal.job, "reserve", refusal.key), str(refusal)) from None
    return whole


def _spell(document: Document, number: int, key: str) -> str:
    key = "param" if key == "params" and "param" in document.data["jobs"][number] else key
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
