"""What every summary is made of."""

from __future__ import annotations

import re


def printable(text: str) -> str:
    """A user's text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def row(label: str, text: str) -> str:
    return f"{label:<10} {text}"
