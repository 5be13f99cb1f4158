"""How cables and their two directions are numbered. No other module does arithmetic on those numbers.

Cable c has two channels: 2c from its first end, and 2c + 1 from its second. Host links follow the cables,
and are numbered in the same way.
"""

from __future__ import annotations


def reverse_of(channel: int) -> int:
    """The other direction of the same cable."""
    return channel ^ 1


def cable_of(channel: int) -> int:
    return channel >> 1


def channels_of(cable: int) -> tuple[int, int]:
    """The one from its first end, and the one from its second."""
    return 2 * cable, 2 * cable + 1
