"""Keeps Python's garbage collector from walking a whole fabric every few hundred events."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# The allocations between two collections of the youngest generation.
_ALLOCATIONS = 50_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    before = gc.get_threshold()
    # A caller who has turned collection off, or made it rarer still, keeps that.
    if not 0 < before[0] < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
