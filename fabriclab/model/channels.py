"""How cables and their two directions are numbered. No other module does arithmetic on those numbers.

A channel is one direction of a cable. Cable c has two: 2c from its first end, and 2c + 1 from its second.
Host links follow the cables, and are numbered in the same way.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# One number, for a frame, or an array of them, for many flows at once.
Whole = TypeVar("Whole", int, "NDArray[np.int64]")


def reverse_of(channel: Whole) -> Whole:
    """The other direction of the same cable."""
    return channel ^ 1


def cable_of(channel: int) -> int:
    return channel >> 1


def channels_of(cable: int) -> tuple[int, int]:
    """The channel from the cable's first end, and the one from its second."""
    return 2 * cable, 2 * cable + 1


def sending_end_of(channel: int) -> int:
    """0 if the first end of its cable sends on this channel, and 1 if the second does."""
    return channel & 1


def channel_count(cables: int) -> int:
    return 2 * cables
