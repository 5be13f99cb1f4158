"""Puts the shape in a model's `config.json` in the place of its path.

The job's parameters then have all of the model, so a run folder or a cluster never needs the file.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fabriclab.core.parsing import Spelling, option
from fabriclab.model.job_options import JobOptions
from fabriclab.nodes.llm.model import parse_model
from fabriclab.nodes.workloads.llm import Llm
from fabriclab.orchestrator.files.model_config import names_a_config, read_model_config


def key_of_config(options: Mapping[str, Any]) -> str | None:
    """The parameter that names a model's file, as the user has spelt it."""
    if str(options.get("workload")).strip().lower() != Llm.name():
        return None
    params: Mapping[str, Any] = options.get("params") or {}
    keys = [key for key, value in params.items() if str(key).lower() == "model" and names_a_config(value)]
    return keys[-1] if keys else None


def config_beside(folder: Path, name: str) -> Path:
    """A path in a file leads from that file's folder, or else from the current one."""
    paths = [each / spelling for each in (folder, Path()) for spelling in (name, name.replace("\\", "/"))]
    return next(filter(os.path.exists, paths), paths[0])


def with_model_read(options: JobOptions, spell: Spelling) -> JobOptions:
    key = key_of_config(options)
    if key is None:
        return options
    params = dict(options.get("params") or {})
    path = Path(str(params[key]).strip())
    with option(spell("params")), option("model"):
        params[key] = read_model_config(path)
        with option(str(path)):
            parse_model(params[key])
    return {**options, "params": params}
