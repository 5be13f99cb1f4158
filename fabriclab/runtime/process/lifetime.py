"""Starting a helper process, and tying it to its parent's life."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

from fabriclab.core import PACKAGE

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)
# Forking needs a single thread, and BLAS would start one per core in each of a thousand workers.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "SPT_NOENV": "1"}
# As in the command itself, so that a program's sets have one order in every placement.
_ENVIRONMENT["PYTHONHASHSEED"] = "0"


def command_for(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    """With the same copy of fabriclab as ours, whatever the current folder holds."""
    home = os.pathsep.join(filter(None, (str(PACKAGE.parent), os.environ.get("PYTHONPATH"))))
    return os.environ | _ENVIRONMENT | {"PYTHONPATH": home}


def end_with_parent() -> None:
    """A worker's lifeline works everywhere, but one that spins in a program never looks at it."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
