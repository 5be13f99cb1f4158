"""Lets a command that stays up end in order when its terminal is closed."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stopping_on_hangup() -> Iterator[None]:
    """SIGHUP acts as SIGTERM does, unless it is ignored, as under nohup."""

    def stop(*_: object) -> None:
        # The shell and the kernel each send one, and the second must not cut the clean-up short.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.raise_signal(signal.SIGTERM)

    if signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGHUP, stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGHUP) is stop:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
