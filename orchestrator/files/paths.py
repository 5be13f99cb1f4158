"""Finds the file that a path in a flag or in another file names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fabriclab.orchestrator.files.access import require_access


def find_file(name: str, folders: Sequence[Path]) -> Path | None:
    """Looks in each folder in turn. A path that was written on Windows, with backslashes, is found too."""
    for folder in folders:
        require_access(folder / name)
        for spelling in (name, name.replace("\\", "/")):
            # `Path.is_file` would raise an error for a name that is too long.
            if os.path.isfile(folder / spelling):  # noqa: PTH113
                return folder / spelling
    return None


def shown(path: Path) -> str:
    """The path as a user would type it to mean a file, and not a bundled name."""
    return str(path) if len(path.parts) > 1 else f"./{path}"
