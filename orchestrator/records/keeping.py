"""Runs a job, and keeps the record and the capture that were asked for."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fabriclab.core.errors import FabricError
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.orchestrator.observing.capture import Capture
from fabriclab.orchestrator.records.folder import CAPTURE, copy_capture, save_run
from fabriclab.orchestrator.run.deaths import Death
from fabriclab.orchestrator.run.launch import Observer, Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.runtime.collector import collecting_rarely


def execute_and_keep(
    run: Run, folder: Path | None, observe: Observer = lambda *_: None, deaths: Iterable[Death] = ()
) -> Outcome:
    """With no folder, a capture goes to a new file in the current one."""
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
                outcome.capture = unused_like(Path(CAPTURE), keep_suffix=True)
                copy_capture(file, outcome.capture)
    except OSError as error:
        if not run.captured:
            raise
        raise FabricError(f"the capture could not be written: {error.strerror}") from None
    return outcome
