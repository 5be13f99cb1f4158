"""Tells what a file or folder on disk is meant to be, even where it has mistakes."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.files.yaml_reader import read_yaml

# The keys that mark a file as a topology. `version` and `faults` are not among them, since drills and saved
# results have them too.
TOPOLOGY_KEYS = frozenset(
    {"profile", "shape", "host", "links", "switch", "transport", "qos", "manager"}
    | {"scale_up", "xpu", "library", "nccl", "telemetry", "overrides", "devices", "compatibility"}
    | {"firmware"}
)
_MAX_BYTES = 2**30


def is_run_folder(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("run.json", "result.json"))  # noqa: PTH113


def is_topology(path: Path) -> bool:
    top = _top_level(path)
    if _is_drill(top):
        return False
    return not TOPOLOGY_KEYS.isdisjoint(top) or top.keys() - {"version"} == {"faults"}


def is_drill(path: Path) -> bool:
    return _is_drill(_top_level(path))


def _is_drill(top: dict[str, Any]) -> bool:
    if isinstance(top.get("topology"), dict) and "nodes" in top["topology"]:
        return False  # It is a lab of containerlab's.
    # A drill with a misspelt key must be refused, and not passed over.
    return any(difflib.get_close_matches(key, top, cutoff=0.8) for key in ("topology", "expect"))


def _top_level(path: Path) -> dict[str, Any]:
    """A file's top-level keys. In invalid YAML, they are the keys that start a line, with no values."""
    try:
        return dict(read_yaml(path).data)
    except ConfigError:
        text = read_text(path, _MAX_BYTES).lower()
        return dict.fromkeys(re.findall(r"""(?m)^[{"']*(\w+)["']? *:""", text))


def drills_under(folder: Path) -> list[Path]:
    """The drills in a folder and in those below it, in the order of their paths."""
    return [path for path in _yaml_files(folder, seen=set()) if is_drill(path)]


def _yaml_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    # A virtual environment may hold an installed fabriclab, with all the bundled drills.
    if folder.resolve() in seen or is_run_folder(folder) or os.path.exists(folder / "pyvenv.cfg"):  # noqa: PTH110
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(
            f"{folder}: cannot be read: {error.strerror}; move it, or name each drill"
        ) from None
    for entry in entries:
        # Hidden files are an editor's or the system's, as macOS's `._a.yaml` is.
        if entry.name.startswith("."):
            continue
        if os.path.isdir(entry):  # noqa: PTH112
            yield from _yaml_files(entry, seen)
        elif entry.suffix.lower() in (".yaml", ".yml"):
            yield entry
