"""`fabriclab.replay`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabriclab.api.inputs import (
    read_run_options,
)
from fabriclab.api.keywords import (
    Number,
    path_text,
    takes,
)
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.summary import summary_lines
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.records.folder import Recording, load_run
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.records.matching import differences
from fabriclab.orchestrator.results.json_fields import NOT_IN_JSON
from fabriclab.orchestrator.results.result import Result
from fabriclab.orchestrator.run.launch import AUTO


@dataclass(kw_only=True, repr=False)
class ReplayResult(CommandResult):
    """The verdict on a replay. The fields of the run's `Result`, such as `digest`, are its attributes too."""

    _main_table = "ranks"

    result: Result = field(metadata=NOT_IN_JSON)
    matches: bool
    differences: list[str]
    recorded_digest: str | None
    recorded_by: str | None
    # False if another version made the record, since its model's times may differ.
    times_compared: bool

    def __getattr__(self, name: str) -> Any:
        # While it is being unpickled it has no fields yet.
        if "result" not in vars(self) or name not in self.result:
            raise AttributeError(f"'{type(self).__name__}' has no field '{name}'")
        return self.result[name]

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | super().to_json()


@takes()
def replay(
    folder: PathName,
    *,
    workers: Number | None = None,
    capture: str | Sequence[str] = (),
    stall_limit: str | None = None,
    verbose: int = 0,
    listener: Listener = PYTHON,
) -> ReplayResult:
    """Runs again what `out` recorded. `matches` says whether it came out the same."""
    given = {"workers": workers, "capture": capture, "stall_limit": stall_limit, "verbose": verbose}
    options = read_run_options(given, usual_workers=AUTO)
    recording = load_run(Path(path_text("folder", folder)), options, listener.spell)
    run = recording.run
    with listener.running_programs(), listener.watching(run.job_set) as observe:
        outcome = execute_and_keep(run, None, observe, recording.deaths)
    changes = _changes(recording, outcome.result)
    listener.on_failures(outcome)

    def lines() -> Iterator[str]:
        yield from summary_lines(outcome, run.topology, run.job_set)
        yield from _verdict_lines(recording, changes)

    return ReplayResult(
        result=outcome.result,
        matches=not changes,
        differences=changes,
        recorded_digest=recording.digest,
        recorded_by=recording.made_by,
        times_compared=recording.ending is None,
        _lines=lines,
    )


def _changes(recording: Recording, replayed: Result) -> list[str]:
    if recording.ending:
        return list(differences(recording.ending, replayed))
    if recording.digest is None:
        return ["the recorded digest is unknown; that run lost its workers"]
    if recording.digest != replayed.digest:
        hint = "a program may depend on more than its seed, or a file was changed, or left by the first run"
        if recording.run.job_set.runs_scripts:
            hint += "; keep checkpoints in {checkpoints}"
        return [f"the recorded digest is {recording.digest}; {hint}"]
    return []


def _verdict_lines(recording: Recording, changes: list[str]) -> Iterator[str]:
    if recording.ending:
        recorder = f"another version of fabriclab ({recording.made_by}) recorded this run"
        yield row("version", f"{recorder}, so times were not compared")
    for change in changes:
        yield row("DIFFERENT", change)
    if not changes and recording.ending:
        yield row("replay", "the verdict, the errors' types and the returned results match")
    elif not changes:
        yield row("replay", "the digest matches the recorded one")
