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
