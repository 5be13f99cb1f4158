"""Runs a job, and keeps the record and the capture that were asked for."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.orchestrator.records.folder import CAPTURE, copy_capture, save_run
from fabriclab.orchestrator.results.capture import Capture
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.progress import Observer
from fabriclab.runtime.gc_tuning import collecting_rarely


def execute_and_keep(
    run: Run, folder: Path | None, observe: Observer = lambda *_: None, deaths: Iterable[Death] = ()
) -> Outcome:
    """With no folder, a capture goes to a new file in the current one."""
    require_room_for_capture(run, folder)
    try:
        with (
            collecting_rarely(),
            tempfile.TemporaryFile() if run.captured else contextlib.nullcontext() as file,
        ):
            capture = Capture(file, run.topology, run.captured) if file else None
            outcome = run.execute(observe, keep_logs=folder is not None, deaths=deaths, capture=capture)
            if capture:
                capture.write_before()
                outcome.result.warnings.extend(capture.warnings)
            if folder is not None:
                save_run(folder, run, outcome, file)
            elif file:
                outcome.capture = _keep_capture(file)
    except OSError as error:
        if not run.captured:
            raise
        raise FabricError(f"the capture could not be written: {error.strerror}") from None
    return outcome


def require_room_for_capture(run: Run, folder: Path | None) -> None:
    if run.captured and folder is None and not os.access(os.curdir, os.W_OK | os.X_OK):
        raise ConfigError(
            f"{run.spell('capture')}: {CAPTURE} goes into the current folder, which cannot be written to; "
            "work in another, or name a run folder with --out"
        )


def _keep_capture(file: BinaryIO) -> Path:
    path = unused_like(Path(CAPTURE), keep_suffix=True)
    try:
        copy_capture(file, path)
    except FileExistsError:
        # Another process has taken the name since, so the file is not ours to remove.
        raise
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path
