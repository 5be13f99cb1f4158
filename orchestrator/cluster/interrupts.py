"""Tells a signal from a KeyboardInterrupt that a program in the orchestrator's own process has raised."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def noting_interrupts(note: Callable[[], None]) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        note()
        raise KeyboardInterrupt

    # One that is ignored, as SIGINT is in a shell's background job, stays so.
    numbers = [
        each
        for each in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(each) is signal.default_int_handler
    ]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
