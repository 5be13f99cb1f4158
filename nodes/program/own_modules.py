"""Tells the user's own modules, which each rank has a copy of, from libraries, which ranks share."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection
from pathlib import Path

from fabriclab.core.failure import is_user_code

_STANDARD_LIBRARY = Path(os.__file__).parent
_LIBRARY_FOLDERS = frozenset(("site-packages", "dist-packages", "lib-dynload"))
# These may lie anywhere: our own checkout, the running script, and the debuggers that editors bring.
_NEVER_OWN = "fabriclab", "__main__", "__mp_main__", "debugpy"
_DEBUGGER_PREFIXES = "pydev", "_pydev"

# The names in `sys.modules` that are known to be libraries, so that each is looked at only once.
shared_names: set[str] = set()


def loaded_own_modules(besides: Collection[str] = ()) -> set[str]:
    """The names of the user's own modules that are in `sys.modules`."""
    loaded = set(sys.modules)
    shared_names.intersection_update(loaded)
    unknown = loaded.difference(shared_names, besides)
    own = {name for name in unknown if is_own(name, place_of(sys.modules.get(name)))}
    shared_names.update(unknown - own)
    return own


def place_of(module: object) -> str | None:
    """The module's file, or a namespace package's first folder."""
    try:
        # `getattr` would make a lazy module load.
        names = object.__getattribute__(module, "__dict__")
        location = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    except (AttributeError, KeyError, TypeError):
        return None
    return location if isinstance(location, str) else None


@functools.lru_cache(maxsize=4096)
def is_own(name: str, location: str | None) -> bool:
    """An editable install is the user's own, since its files lie outside the library folders."""
    top = name.partition(".")[0]
    if location is None or top in _NEVER_OWN or top.startswith(_DEBUGGER_PREFIXES):
        return False
    path = Path(location)
    if not path.is_absolute() or _LIBRARY_FOLDERS.intersection(path.parts):
        return False
    if path.is_relative_to(_STANDARD_LIBRARY):
        return False
    return not any(each.name in _installed_in(each.parent) for each in (path, *path.parents))


def is_library_file(path: str) -> bool:
    """Code that has no file, such as a notebook's, is the user's."""
    return not is_user_code(path) or (Path(path).is_absolute() and not is_own("", path))


@functools.lru_cache(maxsize=1024)
def _installed_in(folder: Path) -> set[str]:
    """What `pip install --target` has put in this folder."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for text in records for line in text.splitlines()}
