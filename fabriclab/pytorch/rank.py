"""A rank's process: prepares PyTorch, runs the script as `__main__`, and tells its xPU how that ended."""

from __future__ import annotations

import atexit
import contextlib
import os
import random
import re
import runpy
import subprocess
import sys
import traceback
import types
from pathlib import Path

import numpy as np

from fabriclab.core.failure import encodable, is_user_code
from fabriclab.nodes.script.messages import Exit, Launch
from fabriclab.pytorch.line import Line


def main(descriptor: int, lifeline: int) -> None:
    _end_with(lifeline)
    line = Line(descriptor)
    ending = [Exit()]
    # The first to be registered runs last, after any of the script's that still use the fabric.
    atexit.register(lambda: line.exit(ending[0]) if line.is_ours else None)
    try:
        with _prepared(line):
            _run(line.launch)
    except BaseException as error:
        if not line.is_ours or (isinstance(error, SystemExit) and not error.code):
            raise
        ending[0] = end = _exit_for(error)
        if end.failed_call is None:
            # The result says more, but only once every other rank stands still.
            sys.stderr.write(f"rank {line.launch.rank} ends with {end.kind}\n")
        sys.exit(1)


def _end_with(lifeline: int) -> None:
    """Leaves a shell in our process group, which kills all of that once the xPU's process has gone."""
    watch = "exec 3<&0; (read _ <&3; kill -s KILL 0) &"
    subprocess.run(
        ["/bin/sh", "-c", watch], stdin=lifeline, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.close(lifeline)


def _prepared(line: Line) -> contextlib.AbstractContextManager[object]:
    import torch

    from fabriclab.pytorch.bypasses import refuse_bypasses
    from fabriclab.pytorch.files import guard_files
    from fabriclab.pytorch.redirect import redirect

    redirect(line)
    refuse_bypasses(line.launch)
    if line.launch.repeat:
        guard_files(line.launch.repeat)
    # So that a script which seeds nothing still repeats.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(line.launch.seed)
    if not line.launch.counts_operations:
        return contextlib.nullcontext()
    from fabriclab.pytorch.counting import Counting

    return Counting(line)


def _run(launch: Launch) -> None:
    sys.argv = [launch.target, *launch.arguments]
    sys.path.insert(0, str(Path.cwd() if launch.is_module else Path(launch.target).resolve().parent))
    # runpy's public calls take it away again, before `atexit` and other threads are done with it.
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    if launch.is_module:
        runpy._run_module_as_main(launch.target)  # type: ignore[attr-defined]
    else:
        script.__file__ = launch.target
        exec(
            compile(Path(launch.target).read_bytes(), launch.target, "exec", dont_inherit=True), vars(script)
        )


def _exit_for(error: BaseException) -> Exit:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if is_user_code(frame.filename) and "runpy" not in frame.filename
    ]
    message = str(error)
    failed_call = getattr(error, "failed_call", None)
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        message = f"the script exited with status {error.code}"
    last_line = report.stack[-1].line if report.stack else ""
    if "torch" in sys.modules and (
        re.search(r"(?i:cuda|nvidia)|\bGPUs?\b", message) or ".cuda" in (last_line or "")
    ):
        from fabriclab.pytorch.redirect import NO_CUDA

        message = f"{message}: {NO_CUDA}".removeprefix(": ")
    # Where in the script a call failed is worth a line or two, and PyTorch's own frames nothing.
    if failed_call is not None:
        library = str(Path(sys.modules["torch"].__path__[0]))
        text = "".join(
            traceback.format_list([each for each in report.stack if not each.filename.startswith(library)])
        )
    else:
        text = "".join(report.format())
    return Exit(type(error).__name__, encodable(message), encodable(text), failed_call)
