"""Care for stdout and stderr."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator


def printable(text: str) -> str:
    """A user's text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """At the level of descriptors, so that it holds for workers and C libraries too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def row(label: str, text: str) -> str:
    return f"{label:<10} {text}"
