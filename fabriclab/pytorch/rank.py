"""A rank's process: prepares PyTorch, runs the script as `__main__`, and tells its xPU how that ended."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib.machinery
import os
import random
import runpy
import subprocess
import sys
import traceback
import types
from pathlib import Path

import numpy as np

from fabriclab.core.failure import encodable, is_user_code
from fabriclab.nodes.script.messages import Exit, Launch
from fabriclab.pytorch.gpu.advice import advice_for, note_early_exit
from fabriclab.pytorch.xpu_connection import XpuConnection


def main(descriptor: int, lifeline: int) -> None:
    _end_with(lifeline)
    xpu = XpuConnection(descriptor)
    end = Exit()

    def tell_xpu() -> None:
        if xpu.is_ours:
            xpu.exit(end)

    # The first to be registered runs last, after any of the script's that still use the fabric.
    atexit.register(tell_xpu)
    try:
        with _prepared(xpu), _checked_for_races(xpu):
            _run(xpu.launch)
    except BaseException as error:
        if not xpu.is_ours:
            raise
        if isinstance(error, SystemExit) and not error.code:
            if xpu.launch.rank == 0 and not (xpu.launch.gpus or xpu.has_used_the_fabric):
                note_early_exit()
            raise
        end = _exit_for(error, as_gpu=bool(xpu.launch.gpus))
        if end.failed_call is None:
            # The result says more, but only once every other rank stands still.
            sys.stderr.write(f"rank {xpu.launch.rank} ends with {end.kind}\n")
        sys.exit(1)


def _end_with(lifeline: int) -> None:
    """Leaves a shell in our process group, which kills all of that once the xPU's process has gone."""
    watch = "exec 3<&0; (read _ <&3; kill -s KILL 0) &"
    subprocess.run(
        ["/bin/sh", "-c", watch], stdin=lifeline, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    os.close(lifeline)


def _import_torch() -> None:
    """Its objects last as long as the process, so the garbage collector need never spend time on them."""
    gc.disable()
    importlib.import_module("torch")
    gc.freeze()
    gc.enable()


def _prepared(xpu: XpuConnection) -> contextlib.AbstractContextManager[object]:
    _import_torch()
    import torch

    from fabriclab.pytorch import streams
    from fabriclab.pytorch.bypasses import refuse_bypasses
    from fabriclab.pytorch.files import guard_files
    from fabriclab.pytorch.redirect import redirect
    from fabriclab.pytorch.warning_places import place_warnings_in_the_script

    place_warnings_in_the_script()
    blanking = None
    if xpu.launch.is_blank:
        from fabriclab.pytorch.blank.install import without_data

        # This comes first, so that streams wait for a tensor before anything asks whether it is blank.
        blanking = without_data(xpu.launch)
    elif xpu.launch.rank == 0:
        from fabriclab.pytorch.blank.advice import warn_of_large_models

        warn_of_large_models(xpu.launch.size)
    redirect(xpu)
    refuse_bypasses(xpu.launch)
    if xpu.launch.gpus:
        from fabriclab.pytorch.gpu.install import as_gpu

        as_gpu(xpu.launch.gpus)
    if xpu.launch.repeat:
        guard_files(xpu.launch.repeat)
    # With these seeds, a script that seeds nothing still repeats.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(xpu.launch.seed)
    # The mode that is entered last sees each operator first.
    modes = contextlib.ExitStack()
    if blanking:
        modes.enter_context(blanking)
    if xpu.launch.counts_operations:
        from fabriclab.pytorch.counting import Counting

        modes.enter_context(Counting(xpu))
    modes.enter_context(streams.running())
    return modes


def _checked_for_races(xpu: XpuConnection) -> contextlib.AbstractContextManager[object]:
    if not xpu.launch.races:
        return contextlib.nullcontext()
    from fabriclab.pytorch.races.watch import watching_for_races

    return watching_for_races(xpu)


def _run(launch: Launch) -> None:
    sys.argv = [launch.typed_path or launch.target, *launch.arguments]
    folder = Path.cwd() if launch.is_module else Path(launch.target).resolve().parent
    sys.path.insert(0, str(folder))
    # runpy's public calls take `__main__` away again, before `atexit` and other threads are done with it.
    script = types.ModuleType("__main__")
    sys.modules["__main__"] = script
    if launch.is_module:
        runpy._run_module_as_main(launch.target)  # type: ignore[attr-defined]
    else:
        script.__file__ = launch.target
        script.__loader__ = importlib.machinery.SourceFileLoader("__main__", launch.target)
        code = compile(Path(launch.target).read_bytes(), launch.target, "exec", dont_inherit=True)
        exec(code, vars(script))


def _exit_for(error: BaseException, *, as_gpu: bool) -> Exit:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if is_user_code(frame.filename) and "runpy" not in frame.filename
    ]
    failed_call = getattr(error, "failed_call", None)
    if failed_call is None:
        text = "".join(report.format())
    else:
        # Where in the script a call failed is worth a line or two, and PyTorch's own frames nothing.
        library = str(Path(sys.modules["torch"].__path__[0]))
        own_frames = [frame for frame in report.stack if not frame.filename.startswith(library)]
        text = "".join(traceback.format_list(own_frames))
    last_line = report.stack[-1].line if report.stack else None
    return Exit(
        kind=type(error).__name__,
        message=encodable(_message_for(error, last_line or "", as_gpu)),
        traceback=encodable(text),
        failed_call=failed_call,
    )


def _message_for(error: BaseException, last_line: str, as_gpu: bool) -> str:
    """The error's text, with advice if the script seems to have wanted a GPU."""
    message = str(error)
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        message = f"the script exited with status {error.code}"
    if advice := advice_for(error, last_line, as_gpu=as_gpu):
        return f"{message}: {advice}".removeprefix(": ")
    return message
