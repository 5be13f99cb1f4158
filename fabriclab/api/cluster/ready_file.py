"""The file of `--ready-file`, which `up` and `worker` make and remove."""

from __future__ import annotations

import os
from pathlib import Path

from fabriclab.core.errors import ConfigError


def ready_file_of(name: str, text: str | None) -> Path | None:
    """An empty file may be there already, since a process that is killed leaves its own behind."""
    if not text:
        return None
    path = Path(text).absolute()
    try:
        if not os.path.lexists(path):
            path.touch(exist_ok=False)
            path.unlink()
        elif path.is_symlink() or not path.is_file() or path.stat().st_size:
            raise ConfigError(f"{name}: {text} exists, and would be removed; name a new file")
        elif not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise ConfigError(f"{name}: {text}: cannot be written: {error.strerror}; name another") from None
    return path
