"""The cluster's log: its latest lines for clients and on disk, and all of them on stderr."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import re
import sys
import threading
import time
from collections import deque

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.cluster.archive import LINES_KEPT, Archive
from fabriclab.orchestrator.cluster.disclosure import entry_for
from fabriclab.orchestrator.cluster.messages import EventLine, LogEntry

_LONGEST_ENTRY = 2000
_COMPLAINTS_PER_SECOND = 20


class EventLog:
    """Any thread may write."""

    def __init__(self) -> None:
        # The cluster's virtual time, and the job that is running.
        self.now = 0
        self.job: int | None = None
        self._entries: deque[EventLine] = deque(maxlen=LINES_KEPT)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._archive: Archive | None = None
        # A job in this process replaces `sys.stderr` while it runs.
        self._stderr = sys.stderr
        # When the latest warnings were logged, on the monotonic clock.
        self._complaints: deque[float] = deque([-1], maxlen=_COMPLAINTS_PER_SECOND)

    def continue_in(self, archive: Archive) -> None:
        """Goes on from the lines that earlier clusters in the same folder have left."""
        with self._lock:
            self._entries.extend(archive.lines())
            last_number = self._entries[-1].entry.number if self._entries else 0
            self._numbers = itertools.count(last_number + 1)
            self._archive = archive

    def write(
        self, event: str, what: str, at: int | None = None, job: int | None = None, public: str | None = None
    ) -> None:
        """`public` takes the place of `what` for the roles that may not see code."""
        wall = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        with self._lock:
            entry = LogEntry(
                number=next(self._numbers),
                wall=wall,
                time_us=(self.now if at is None else at) / US,
                job=job or self.job,
                event=event,
                what=what[:_LONGEST_ENTRY],
            )
            line = EventLine(entry, public)
            self._entries.append(line)
            # A full disk costs lines, but does not stop the cluster.
            with contextlib.suppress(OSError, ConfigError):
                if self._archive:
                    self._archive.add_line(line)
            with contextlib.suppress(OSError):
                print(line_of(entry), file=self._stderr, flush=True)

    def complain(self, what: str, public: str | None = None) -> None:
        """Logs a warning. Their rate is limited, or a flood of bad messages would push all else out."""
        if len(self._complaints) < _COMPLAINTS_PER_SECOND or time.monotonic() - self._complaints[0] > 1:
            self._complaints.append(time.monotonic())
            self.write("warning", what, public=public)

    def after(self, number: int, role: str) -> list[LogEntry]:
        with self._lock:
            return [entry_for(role, line) for line in self._entries if line.entry.number > number]


def line_of(entry: LogEntry) -> str:
    job = f"job {entry.job}" if entry.job else ""
    what = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", entry.what)
    time_of_day = entry.wall[11:23]
    return f"{time_of_day} {format_time(entry.time_us * US):>12}  {job:<8} {entry.event:<10} {what}"
