"""A cluster's log and finished jobs on disk, where they outlast it.

The folder has `log.jsonl`, and for each job `N.job`, which `export` needs, and `N.seen`, which `diagnose` and
`report` need. Each part is bounded, and the oldest goes first. Only the owner can read any of it, since jobs
hold code.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.messages import EventLine, JobView, Observed

T = TypeVar("T")

JOBS_KEPT = 100
# A result can hold whole tensors.
RESULTS_KEPT = 20
LINES_KEPT = 5000
_MAX_BYTES_OF_A_KIND = 2**29
_JOB = ".job"
_SEEN = ".seen"


class Archive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._log = folder / "log.jsonl"
        self._lines_written = 0

    def exists(self) -> bool:
        return os.path.isfile(self._log) or bool(self._numbers(_JOB))  # noqa: PTH113

    def lines(self) -> list[EventLine]:
        if not os.path.lexists(self._log):
            return []
        lines = []
        for text in self._bytes_of(self._log).splitlines()[-LINES_KEPT:]:
            # A full disk or a SIGKILL may have cut a line short.
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                lines.append(msgspec.json.decode(text, type=EventLine))
        return lines

    def add_line(self, line: EventLine) -> None:
        # Cutting the file down only now and then keeps a line's cost constant.
        if self._lines_written % LINES_KEPT == 0:
            self._write(self._log, msgspec.json.Encoder().encode_lines(self.lines()))
        self._lines_written += 1
        with self._log.open("ab") as log:
            log.write(msgspec.json.encode(line) + b"\n")

    def last_job(self) -> int:
        """The highest number that a job has had, or 0."""
        logged = [line.entry.job for line in self.lines() if line.entry.job]
        return max(self._numbers(_JOB) + logged, default=0)

    def add_job(self, view: JobView, seen: Observed | None) -> None:
        self._add(view.number, _JOB, replace(view, outcome=None, without_faults=None), JOBS_KEPT)
        if seen:
            self._add(view.number, _SEEN, _without_returned_values(seen), RESULTS_KEPT)

    def _add(self, number: int, suffix: str, content: object, most: int) -> None:
        """Writes a job's file, and removes older ones past the limits. The newest stays, however large."""
        self._write(self.folder / f"{number}{suffix}", msgspec.msgpack.encode(content))
        total = 0
        for age, each in enumerate(reversed(self._numbers(suffix))):
            path = self.folder / f"{each}{suffix}"
            total += path.stat().st_size
            if age >= most or (age > 0 and total > _MAX_BYTES_OF_A_KIND):
                path.unlink()

    def job(self, number: int | None) -> JobView:
        """The job with this number, or the latest if `number` is None."""
        numbers = self._numbers(_JOB)
        if number is None and not numbers:
            raise ConfigError("no job has run yet; start one with submit")
        if number is not None and number not in numbers:
            raise ConfigError(
                f"there is no job {number}; the latest {JOBS_KEPT} that ran are all that is kept"
            )
        return self._read(self.folder / f"{number or numbers[-1]}{_JOB}", JobView)

    def latest_seen(self) -> Observed:
        if not (numbers := self._numbers(_SEEN)):
            raise ConfigError("no job has run yet, so there is nothing to see; start one with submit")
        return self._read(self.folder / f"{numbers[-1]}{_SEEN}", Observed)

    def remove(self) -> None:
        """Removes the archive's own files, and the folder if that empties it."""
        for suffix in (_JOB, _SEEN):
            for number in self._numbers(suffix):
                (self.folder / f"{number}{suffix}").unlink()
        self._log.unlink(missing_ok=True)
        for draft in self.folder.glob(".*.new"):
            draft.unlink()
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _numbers(self, suffix: str) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob(f"*{suffix}") if path.stem.isdecimal())

    def _write(self, path: Path, content: bytes) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        draft = path.with_name(f".{path.name}.new")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _read(self, path: Path, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self._bytes_of(path), type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(
                f"{path}: is damaged, or of another fabriclab ({error}); read it with the one that wrote it"
            ) from None

    def _bytes_of(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}; ask the cluster's owner") from None


def _without_returned_values(seen: Observed) -> Observed:
    """What ranks return has no bound on its size, and no report shows it."""
    if seen.result is None:
        return seen
    result = values.unpack(seen.result)
    for rank in result["ranks"]:
        rank["result"] = None
    return replace(seen, result=values.pack(result))
