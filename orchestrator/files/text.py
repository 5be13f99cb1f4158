"""A user's file as text, however their editor saved it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size

# What web pages and word processors put where a space was meant, or where nothing was.
_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be read: {reason}; check the path") from None
    if len(raw) > limit:
        raise ConfigError(f"{path}: is larger than the limit of {format_size(limit)}")
    return raw


def read_text(path: Path, limit: int) -> str:
    raw = read_bytes(path, limit)
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ConfigError(f"{path}: is not a text file; save it as UTF-8 text")
    return re.sub(r"\r+\n|\r", "\n", text.translate(_SPACES).rstrip("\x1a"))
