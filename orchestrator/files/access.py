"""Keeps a cluster from opening a file because a request names it, whichever key the name came in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from fabriclab.core import PACKAGE
from fabriclab.core.errors import ConfigError

_is_restricted = ContextVar("is_restricted", default=False)


@contextlib.contextmanager
def only_bundled_files() -> Iterator[None]:
    """Inside, and on this thread alone, the readers of users' files refuse all but fabriclab's own data."""
    token = _is_restricted.set(True)
    try:
        yield
    finally:
        _is_restricted.reset(token)


def require_access(path: Path) -> None:
    """The check does not look at the disk, so a refusal does not reveal whether the file exists."""
    if not _is_restricted.get():
        return
    if not (path.is_relative_to(PACKAGE) and path.suffix == ".yaml" and ".." not in path.parts):
        raise ConfigError(f"{path!s:.200}: a cluster opens no file that a request names; use submit")
