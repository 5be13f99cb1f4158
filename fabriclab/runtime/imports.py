"""Lets a program import the files beside it, as a script can, and forgets them after its job."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fabriclab.nodes.jobs.spec import FileProgram


@contextlib.contextmanager
def beside(file: FileProgram | None) -> Iterator[None]:
    if file is None:
        yield
    elif file.helpers is None:
        with _importing_from(Path(file.path).parent):
            yield
    else:
        with tempfile.TemporaryDirectory(prefix="fabriclab-") as folder, _importing_from(Path(folder)):
            write_helpers(file.helpers, Path(folder))
            yield


def write_helpers(helpers: dict[str, bytes], folder: Path) -> None:
    for name, source in helpers.items():
        path = folder / name
        if path.resolve().is_relative_to(folder.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
        sys.path_importer_cache.pop(str(folder), None)
        # The next job may have other files of the same names.
        added = set(sys.modules) - before
        for package in [name for name in added if "." not in name and _lives_in(folder, name)]:
            for name in [name for name in added if name.partition(".")[0] == package]:
                sys.modules.pop(name, None)


def _lives_in(folder: Path, name: str) -> bool:
    module = sys.modules.get(name)
    places = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
    return any(place and Path(place).parent == folder for place in places)
