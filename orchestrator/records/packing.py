"""Keeps the folder of a very large run small. Its devices' readings are so alike that gzip leaves little."""

from __future__ import annotations

import gzip
import io
import zlib
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.text import read_bytes

_LARGEST_PLAIN = 2**20


def packed_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.gz")


def write_packed_if_large(path: Path, content: bytes) -> None:
    if len(content) <= _LARGEST_PLAIN:
        path.write_bytes(content)
    else:
        packed_path(path).write_bytes(gzip.compress(content, compresslevel=6, mtime=0))


def read_packed(path: Path, limit: int) -> bytes:
    try:
        with gzip.open(io.BytesIO(read_bytes(path, limit))) as file:
            content = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path}: is damaged ({error}); restore it, or record the run again") from None
    if len(content) > limit:
        raise ConfigError(f"{path}: unpacks to more than any run leaves; restore it, or record the run again")
    return content
