"""Lets what an earlier version recorded be read as it ran, where a user's new file would be refused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_lenient = ContextVar("is_lenient", default=False)


def is_lenient() -> bool:
    """While this is true, a range is cut down to the names that exist, and a flap may have any rate."""
    return _is_lenient.get()


@contextlib.contextmanager
def lenient(is_wanted: bool) -> Iterator[None]:
    before = _is_lenient.set(is_wanted)
    try:
        yield
    finally:
        _is_lenient.reset(before)
