"""Tells the user that a command is at work, where reading or checking a very large fabric takes a while."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

import click

# Of processor time, so that a busy machine does not make a small fabric talk.
_SECONDS_BETWEEN = 4.0
_LOOKS_PER_NOTICE = 8


@contextlib.contextmanager
def saying_if_long(activity: str) -> Iterator[None]:
    """Whole lines on stderr, so that the log of a CI job shows them too."""
    finished = threading.Event()
    started = time.monotonic()

    def watch(last_notice: float) -> None:
        while not finished.wait(_SECONDS_BETWEEN / _LOOKS_PER_NOTICE):
            if time.process_time() - last_notice >= _SECONDS_BETWEEN:
                last_notice = time.process_time()
                with contextlib.suppress(OSError):
                    click.echo(f"still {activity}, after {time.monotonic() - started:.0f} s", err=True)

    watcher = threading.Thread(target=watch, args=[time.process_time()], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
