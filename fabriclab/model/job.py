"""The plain data that jobs are made of. The jobs themselves are in `nodes/job.py`."""

from __future__ import annotations

import msgspec


class SourceFile(msgspec.Struct, frozen=True):
    """A user's Python file. Its text travels with the job, so every rank runs what was checked."""

    path: str
    source: str
    # The files beside it that it imports, by relative path. Only a job for a cluster carries them.
    helpers: dict[str, bytes] | None = None


class Flow(msgspec.Struct, frozen=True, array_like=True):
    """One put of `size` bytes between two ranks, which starts at `start` picoseconds."""

    src: int
    dst: int
    size: int
    start: int


class Reservation(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a job that shares a fabric asks to have for itself."""

    traffic_class: str | None = None
    priority: int | None = None
    # In bits a second.
    bandwidth: int | None = None
    reduce_slots: int | None = None
