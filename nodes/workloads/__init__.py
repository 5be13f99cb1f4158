"""The built-in workloads, one to a file. The file's name is the workload's.

To add one, add a file here with one subclass of `PutWorkload` (a traffic pattern; see `permutation.py`),
`CollectiveWorkload` (see `training.py`) or `Workload`, from `job_kinds/workload.py`. Nothing else has to
change: `--help`, Python, drills, job files, run folders and clusters all find it here.

`--help` imports this module for the names alone, so it imports the workloads only on demand.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabriclab.nodes.job_kinds.workload import Workload


def workload_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def load_workloads() -> dict[str, type[Workload]]:
    return {name: _workload_in(f"{__name__}.{name}") for name in workload_names()}


def _workload_in(module_name: str) -> type[Workload]:
    from fabriclab.nodes.job_kinds.workload import Workload

    found = [
        value
        for value in vars(importlib.import_module(module_name)).values()
        if isinstance(value, type) and issubclass(value, Workload) and value.__module__ == module_name
    ]
    if len(found) != 1:
        raise TypeError(f"{module_name} must define one subclass of Workload, and has {len(found)}")
    return found[0]
