"""Hands the races that a rank's process has found to its job. The process notes each in a file."""

from __future__ import annotations

from pathlib import Path

import msgspec

from fabriclab.model.races import Findings, Race

# A line of text is a warning.
_decode = msgspec.json.Decoder(Race | str).decode_lines


class FoundRaces:
    def __init__(self, findings: Findings | None, path: Path) -> None:
        """`findings` is None unless races are looked for."""
        self._findings = findings
        self._path = path
        self._bytes_taken = 0
        if findings is not None:
            path.touch()

    @property
    def file(self) -> str:
        """Empty if the process is not to look for any."""
        return "" if self._findings is None else str(self._path)

    def take(self) -> None:
        """Call it only while the process stands still, so that the job's races come in a fixed order."""
        if self._findings is None:
            return
        with self._path.open("rb") as file:
            file.seek(self._bytes_taken)
            lines = file.read()
        # Another thread of the script may be half way through a line.
        lines = lines[: lines.rfind(b"\n") + 1]
        self._bytes_taken += len(lines)
        for finding in _decode(lines):
            if isinstance(finding, Race):
                self._findings.add(finding)
            else:
                self._findings.warn(finding)
