"""Puts the files that a program imports on the disk of a worker, or in a run folder."""

from __future__ import annotations

import tempfile
import weakref
from pathlib import Path


def write_helpers(helpers: dict[str, bytes], folder: Path) -> None:
    for name, source in helpers.items():
        path = folder / name
        # The names may come from a cluster's client, so none may lead out of the folder.
        if path.resolve().is_relative_to(folder.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)


class HelperFolder:
    """A temporary folder of helpers, which is removed once no rank of this process holds it."""

    def __init__(self, helpers: dict[str, bytes]) -> None:
        temporary = tempfile.TemporaryDirectory(prefix="fabriclab-")
        weakref.finalize(self, temporary.cleanup)
        self.path = Path(temporary.name)
        write_helpers(helpers, self.path)


_in_use: weakref.WeakValueDictionary[frozenset[tuple[str, bytes]], HelperFolder] = (
    weakref.WeakValueDictionary()
)


def folder_with(helpers: dict[str, bytes]) -> HelperFolder:
    key = frozenset(helpers.items())
    folder = _in_use.get(key) or HelperFolder(helpers)
    _in_use[key] = folder
    return folder
