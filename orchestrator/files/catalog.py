"""The topologies, profiles and drills that come with fabriclab, and what a name stands for.

One rule holds for all three: what is on disk wins over a bundled name, if it is of the right kind.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fabriclab.core import PACKAGE
from fabriclab.core.errors import ConfigError, suggest
from fabriclab.orchestrator.files import kinds
from fabriclab.orchestrator.files.paths import find_file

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


def is_bundled(folder: Path) -> bool:
    """Whether this is a folder of bundled files."""
    return folder in (_FOLDER, _FOLDER / "profiles", DRILLS)


def look_up(
    name: str, bundled: Mapping[str, Path], folders: Sequence[Path], is_of_kind: Callable[[Path], bool]
) -> Path | None:
    """The file that a name or path stands for. Only a file in the first folder can replace a bundled one."""
    if name.lower() not in bundled:
        return find_file(name, folders)
    on_disk = find_file(name, folders[:1])
    # A file that cannot be read as text, such as an executable of that name, does not hide the bundled one.
    with contextlib.suppress(ConfigError):
        if on_disk and is_of_kind(on_disk):
            return on_disk
    return bundled[name.lower()]


def find_topology(name: str | os.PathLike[str]) -> Path:
    return _find(os.fspath(name), topologies(), "topology", kinds.is_topology)


def find_drills(name: str) -> list[Path]:
    """The drills that a folder holds, or else the one that a file or a bundled name is."""
    if os.path.isdir(name):  # noqa: PTH112
        if found := kinds.drills_under(Path(name)):
            return found
        if name.lower() not in drills():
            if kinds.is_run_folder(Path(name)):
                raise ConfigError(f"{name}: is a run folder, and no drill; repeat it with fabriclab replay")
            raise ConfigError(f"{name}: has no .yaml file with the key 'topology'; name a drill")
    return [_find(name, drills(), "drill", kinds.is_drill)]


def _find(name: str, bundled: dict[str, Path], kind: str, is_of_kind: Callable[[Path], bool]) -> Path:
    if found := look_up(name, bundled, [Path()], is_of_kind):
        return found
    # A pipe is read like a file. A path that leads nowhere is returned too, and its reader reports that.
    is_pipe = os.path.exists(name) and not os.path.isdir(name)  # noqa: PTH110, PTH112
    if is_pipe or os.sep in name or "." in name:
        return Path(name)
    raise ConfigError(f"'{name}' is neither a file nor a bundled {kind}; {suggest(name, bundled)}")
