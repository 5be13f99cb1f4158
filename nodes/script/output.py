"""Where a rank's stdout and stderr go: to the terminal, to torchrun's log files, to both, or nowhere."""

from __future__ import annotations

import contextlib
import os
import string
import subprocess
from collections.abc import Mapping
from pathlib import Path

from fabriclab.nodes.script.launcher import STDERR, STDOUT, Launcher, streams_of

_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_USUAL_PREFIX = "[${role_name}${local_rank}]:"


class _Tee:
    """Shows the lines that are added to a log file, and copies the wanted ones to a file of all ranks."""

    def __init__(self, log: Path, stream: int, prefix: str, wanted: list[str]) -> None:
        self._log = log.open("rb")
        # A stream's number is also that of its descriptor.
        self._terminal = stream
        self._prefix = prefix.encode()
        self._wanted = [text.encode() for text in wanted]
        self._copy = log.parents[1] / f"filtered_{log.name}"
        self._unfinished_line = b""

    def forward(self) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split(b"\n")
        self._show(lines)

    def close(self) -> None:
        self.forward()
        if self._unfinished_line:
            self._show([self._unfinished_line])
        self._log.close()

    def _show(self, lines: list[bytes]) -> None:
        # The log has every line, so a reader that has gone, such as `head`, need not fail the rank.
        with contextlib.suppress(BrokenPipeError), open(self._terminal, "wb", closefd=False) as terminal:
            terminal.writelines(self._prefix + line + b"\n" for line in lines)
        if copied := [line for line in lines if any(text in line for text in self._wanted)]:
            with self._copy.open("ab") as copy:
                copy.write(b"".join(self._prefix + line + b"\n" for line in copied))


class RankOutput:
    def __init__(
        self, launcher: Launcher, folder: Path, environment: Mapping[str, str], *, rank: int, local_rank: int
    ) -> None:
        """`folder` is this rank's own, for this attempt."""
        folder.mkdir(parents=True, exist_ok=True)
        template = string.Template(environment.get(_PREFIX_VARIABLE) or _USUAL_PREFIX)
        prefix = template.safe_substitute(role_name=launcher.role, rank=rank, local_rank=local_rank)
        is_shown = launcher.shows(local_rank)
        teed = streams_of(launcher.tee, local_rank)
        logged = teed | streams_of(launcher.redirects, local_rank)
        self._to_close = contextlib.ExitStack()
        self._tees: list[_Tee] = []
        # By stream, what `subprocess` takes. With None the rank writes to the terminal itself.
        self.targets: dict[int, int | None] = {}
        for stream, name in _NAMES.items():
            if not logged & stream:
                self.targets[stream] = None if is_shown else subprocess.DEVNULL
                continue
            log = folder / f"{name}.log"
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._to_close.callback(os.close, descriptor)
            self.targets[stream] = descriptor
            if teed & stream and is_shown:
                tee = _Tee(log, stream, prefix, launcher.wanted_in_copy(stream))
                self._to_close.callback(tee.close)
                self._tees.append(tee)

    def forward(self) -> None:
        """Shows the whole lines that the rank has written to its teed streams since the last time."""
        for tee in self._tees:
            tee.forward()

    def close(self) -> None:
        self._to_close.close()
