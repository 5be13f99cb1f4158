"""The topologies, profiles and drills that come with fabriclab."""

from __future__ import annotations

import os
from pathlib import Path

from fabriclab.core import PACKAGE
from fabriclab.core.errors import ConfigError, suggest

_FOLDER = PACKAGE / "topologies"
DRILLS = PACKAGE / "drills"


def topologies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("profiles/*.yaml"))}


def drills() -> dict[str, Path]:
    return {path.stem: path for path in sorted(DRILLS.glob("*.yaml"))}


def headline(path: Path) -> str:
    """A bundled file's first line, which says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def find_topology(name: str | os.PathLike[str]) -> Path:
    return _find(os.fspath(name), topologies(), "topology")


def find_drill(name: str) -> Path:
    return _find(name, drills(), "drill")


def _find(name: str, bundled: dict[str, Path], kind: str) -> Path:
    """A file at that path, or else the bundled one of that name."""
    # Unlike pathlib's, these say False for a name that is too long.
    if os.path.exists(name) and not os.path.isdir(name):  # noqa: PTH110, PTH112
        return Path(name)
    if name.lower() in bundled:
        return bundled[name.lower()]
    if os.sep in name or "." in name:
        return Path(name)
    raise ConfigError(f"'{name}' is neither a file nor a bundled {kind}; {suggest(name, bundled)}")
