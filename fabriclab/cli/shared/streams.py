"""Care for stdout and stderr."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EPIPE)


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


def describe_os_error(error: OSError) -> str:
    reason = error.strerror or str(error)
    if error.filename is not None:
        return f"{error.filename}: {reason}"
    # Python names no file when a write fails. Files are written by code that names them, so this is a stream.
    return f"the output could not be written: {reason}" if error.errno in _WRITE_ERRORS else reason


def drop_unwritable_output() -> None:
    """Python would try to write it once more as it exits, and would then complain and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
