"""Small pieces of English for messages and summaries."""

from __future__ import annotations


def count(number: int, noun: str, plural: str = "") -> str:
    """'1 flow', or '1,024 flows'."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def one_of(words: list[str]) -> str:
    """'a, b or c'."""
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def some(names: list[str], most: int = 4) -> str:
    """'a, b', or 'a, b, c, d and 3 more'."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
