"""The line of code at which an access was started, and what the source says about that line."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

_NODES = Path(__file__).parent.parent
_CALLS = f"{_NODES / 'program'}/"
_PLUMBING = (
    _CALLS,
    f"{_NODES / 'services'}/",
    f"{_NODES / 'races'}/",
    f"{Path(asyncio.__file__).parent}/",
    contextlib.__file__,
)
# Every task and callback is run from here, so the frames above it are not the program's.
_LOOP = asyncio.Handle._run.__code__


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    file: str
    line: int
    is_intended: bool = False
    # Whether what is read here decides if a loop goes on, and whether it is returned to the caller.
    is_tested: bool = False
    is_returned: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class SourceLines:
    """The numbers of the lines of one file whose sites have each of the marks."""

    intended: set[int] = field(default_factory=set)
    tested: set[int] = field(default_factory=set)
    returned: set[int] = field(default_factory=set)


class Sites:
    """Those of one job. Each line has one, so they compare by identity."""

    def __init__(self) -> None:
        self.files: dict[str, SourceLines] = {}
        self._sites: dict[tuple[str, int], Site] = {}

    def at(self, file: str, line: int) -> Site:
        site = self._sites.get((file, line))
        if site is None:
            lines = self.files.get(file) or SourceLines()
            site = self._sites[file, line] = Site(
                file,
                line,
                is_intended=line in lines.intended,
                is_tested=line in lines.tested,
                is_returned=line in lines.returned,
            )
        return site

    def here(self) -> Site:
        return self.call()[0]

    def call(self) -> tuple[Site, str]:
        """The line that is running, and the name of fabriclab's call that it is in, if any."""
        frame, name = _caller(sys._getframe(1))
        if frame:
            return self.at(frame.f_code.co_filename, frame.f_lineno), name
        # The call is a task of its own, as in `gather(win.put(...))`. Its coroutine knows where it was made.
        task = asyncio.current_task()
        origin = getattr(task.get_coro(), "cr_origin", None) if task else None
        return self.at(*origin[0][:2]) if origin else self.at("<task>", 0), name

    def is_polling(self, site: Site) -> bool:
        """Whether what is being read at `site` reaches the test of a loop, there or in a caller."""
        frame = _caller(sys._getframe(1))[0] if site.is_returned else None
        while site.is_returned and not site.is_tested and frame:
            frame, _ = _caller(frame.f_back)
            if frame:
                site = self.at(frame.f_code.co_filename, frame.f_lineno)
        return site.is_tested


def _caller(frame: FrameType | None) -> tuple[FrameType | None, str]:
    name = ""
    while frame and frame.f_code is not _LOOP:
        plumbing = _plumbing_of(frame.f_code.co_filename)
        if plumbing is None:
            return frame, name
        if plumbing == _CALLS:
            name = frame.f_code.co_name
        frame = frame.f_back
    return None, name


@functools.lru_cache(maxsize=1024)
def _plumbing_of(file: str) -> str | None:
    return next((each for each in _PLUMBING if file.startswith(each)), None)
