"""A job's keys in a file, as the options that make the job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import FunctionProgram
from fabriclab.model.job_options import JOB_OPTIONS
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.paths import find_file


def options_from(given: dict[str, Any], document: Document, at: KeyPath, folder: Path) -> dict[str, Any]:
    """Paths lead from `folder`."""
    options = dict(given)
    for key, value in given.items():
        is_function = key == "program" and (callable(value) or isinstance(value, FunctionProgram))
        if key in JOB_OPTIONS and JOB_OPTIONS[key].is_path(value) and not is_function:
            with document.at(*at, key):
                if not isinstance(value, str | os.PathLike):
                    raise ConfigError("expected the name of a file")
                options[key] = beside(folder, str(value))
    params = {**options.pop("param", {}), **options.pop("params", {})}
    return {**options, "params": params}


def beside(folder: Path, name: str) -> Path:
    """A copy of a bundled drill still finds the bundled programs."""
    if found := find_file(name, (folder, Path(), catalog.DRILLS)):
        return found
    wanted = folder / name.replace("\\", "/")
    raise ConfigError(f"there is no file {wanted}; paths lead from the folder of the file that has them")
