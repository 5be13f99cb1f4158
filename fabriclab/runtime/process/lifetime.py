"""Starting a helper process, tying it to its parent's life, and hearing when it ends."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Iterable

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
    """A helper's environment, with the same copy of fabriclab as ours, whatever the current folder holds."""
    python_path = [str(PACKAGE.parent)]
    if inherited := os.environ.get("PYTHONPATH"):
        python_path.append(inherited)
    return os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(python_path)}


def signal_pipe(signals: Iterable[int]) -> tuple[int, int]:
    """Has these signals do nothing but write their numbers to a pipe, whose two ends it gives."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return read_end, write_end


def end_with_parent() -> None:
    """Has Linux kill this process when its parent dies.

    A worker also watches a pipe from its parent, its lifeline. That works on every system, but not while a
    program spins without awaiting.
    """
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
