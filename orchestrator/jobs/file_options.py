"""A job's keys in a file, as the options that make the job."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job_options import JOB_OPTIONS, Names
from fabriclab.nodes.job_kinds.user_code import FunctionProgram
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.paths import find_file
from fabriclab.orchestrator.jobs.models import config_beside, key_of_config
from fabriclab.orchestrator.traces.finding import names_a_trace


def options_from(given: dict[str, Any], document: Document, at: KeyPath, folder: Path) -> dict[str, Any]:
    """`given` are the keys at `at` in the document. Paths lead from `folder`."""
    # The fidelity is the whole run's, so whoever reads the file takes it.
    options = {key: value for key, value in given.items() if key != "fidelity"}
    for key, value in given.items():
        # A job file that is a dict in Python, or is read from a run folder, may hold a function.
        is_function = key == "program" and (callable(value) or isinstance(value, FunctionProgram))
        if key in JOB_OPTIONS and JOB_OPTIONS[key].is_path(value) and not is_function:
            with document.at(*at, key):
                if not isinstance(value, str | os.PathLike):
                    raise ConfigError("expected the name of a file")
                find = _trace_beside if JOB_OPTIONS[key].names is Names.TRACE else beside
                options[key] = find(folder, str(value))
    options["params"] = {**options.pop("param", {}), **options.get("params", {})}
    if model := key_of_config(options):
        options["params"][model] = config_beside(folder, str(options["params"][model]))
    return options


def _trace_beside(folder: Path, name: str) -> Path:
    paths = [each / spelling for each in (folder, Path()) for spelling in (name, name.replace("\\", "/"))]
    return next(filter(names_a_trace, paths), None) or beside(folder, name)


def beside(folder: Path, name: str) -> Path:
    """Also looks among the bundled drills, so that a copy of one still finds its program."""
    if found := find_file(name, (folder, Path(), catalog.DRILLS)):
        return found
    wanted = folder / name.replace("\\", "/")
    raise ConfigError(f"there is no file {wanted}; paths lead from the folder of the file that has them")
