"""The folder in which a script's ranks keep their logs, named as torchrun names it."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.script.launcher import Launcher

_LONGEST_ID = 100


def require_log_dir(given: object) -> None:
    """It is made only when the run starts, so that a refused job leaves nothing behind."""
    if not given or str(given) == os.devnull:
        return
    folder = Path(str(given)).absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise ConfigError(f"{nearest} is not a folder; name another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"{nearest} cannot be written to; name another folder")


def make_log_folder(launcher: Launcher, scratch: Path) -> Path:
    """A new one for each run. If no logs are to be kept, it is in `scratch`, and goes when the run ends."""
    if not launcher.keeps_logs or launcher.log_dir == os.devnull:
        return scratch / "logs"
    parent = Path(launcher.log_dir or tempfile.mkdtemp(prefix="torchelastic_")).absolute()
    parent.mkdir(parents=True, exist_ok=True)
    run_id = re.sub(r"[^\w.-]", "_", launcher.rdzv_id, flags=re.ASCII)[:_LONGEST_ID]
    folder = tempfile.mkdtemp(prefix=f"{run_id}_", dir=parent)
    if not launcher.log_dir:
        sys.stderr.write(f"note: the ranks' logs are in {folder}\n")
    return Path(folder)
