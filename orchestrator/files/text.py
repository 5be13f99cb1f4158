"""A user's file as text, however their editor saved it."""

from __future__ import annotations

import math
import re
from pathlib import Path

import charset_normalizer

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.orchestrator.files.access import require_access

# What web pages and word processors put where a space was meant, or where nothing was.
PASTED_SPACES = {"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""}
_DOS_END_OF_FILE = "\x1a"


def read_bytes(path: Path, limit: int) -> bytes:
    require_access(path)
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be read: {reason}; check the path") from None
    if len(raw) > limit:
        raise ConfigError(f"{path}: is larger than the limit of {format_size(limit)}")
    return raw


def read_verbatim(path: Path, limit: int) -> str:
    """The text with every character that the file holds, and `\\n` at the end of each line."""
    # The last four arguments switch off the library's guess at what looks like prose, so the first encoding
    # that fits every byte wins. Settings and tables are no prose: the guess misreads a lone `€` in UTF-8.
    decoded = charset_normalizer.from_bytes(
        read_bytes(path, limit),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
        threshold=math.inf,
        steps=1,
        chunk_size=1,
    ).best()
    if decoded is None or "\0" in str(decoded):
        raise ConfigError(
            f"{path}: is not a text file in UTF-8, Windows-1252, or UTF-16 with a byte order mark; "
            "save it as UTF-8"
        )
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", str(decoded).rstrip(_DOS_END_OF_FILE))


def read_text(path: Path, limit: int) -> str:
    """The text with pasted spaces made plain, for tables and logs, where they cannot be meant as they are."""
    return read_verbatim(path, limit).translate(str.maketrans(PASTED_SPACES))
