"""Turns a cluster's job into a drill that repeats it."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.recalling import job_of
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.orchestrator.cluster.drill_export import as_drill
from fabriclab.orchestrator.files.writing import require_new_file, unused_like, whole_folder, write_file


@dataclass(frozen=True)
class ExportedJob:
    job: int
    # The drill, as YAML.
    text: str

    def __str__(self) -> str:
        return self.text


def export_job(access: ClusterAccess, job: int | None, out: str | None) -> ExportedJob:
    with option(access.spell("out")):
        if out is not None:
            require_new_file(Path(out))
    view = job_of(job, access)
    files = unused_like(Path(out or "drill").with_suffix(".files"))
    with tempfile.TemporaryDirectory(prefix="fabriclab-") as scratch:
        text = as_drill(view, Path(scratch), files.name)
        if any(Path(scratch).iterdir()):
            if out is None:
                raise ConfigError(
                    f"job {view.number} has files of its own; "
                    f"give {access.spell('out')} FILE to put them beside"
                )
            with whole_folder(files, last="") as draft:
                shutil.copytree(scratch, draft, dirs_exist_ok=True)
    if out is not None:
        write_file(Path(out), text)
    return ExportedJob(view.number, text)
