"""Messages with flags among their data, as in NCCL's protocols LL and LL128.

A GPU that polls a line's flag knows that the line has come, and needs no fence. The price is the flags' share
of the wire.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fabriclab.core.payload import Blank, Payload

_SET = 1


class Line(NamedTuple):
    """Both are bytes."""

    data: int
    flag: int

    @property
    def length(self) -> int:
        return self.data + self.flag


class Posting(NamedTuple):
    """How a library sends one message."""

    line: Line | None
    # In picoseconds, until it leaves.
    delay: int
    # The messages that a proxy posts do not hold up those that the xPU writes itself.
    is_proxied: bool


def with_flags(data: Payload, line: Line) -> Payload:
    """The last line is filled up with zeros."""
    count = math.ceil(len(data) / line.data)
    if isinstance(data, Blank):
        return Blank(count * line.length, data.labels)
    filled = np.zeros(count * line.data, np.uint8)
    filled[: len(data)] = np.frombuffer(data, np.uint8)
    lines = np.full((count, line.length), _SET, np.uint8)
    lines[:, : line.data] = filled.reshape(count, line.data)
    return lines.reshape(-1).data


def without_flags(lines: Payload, line: Line, size: int) -> Payload:
    """`size` is that of the data."""
    if isinstance(lines, Blank):
        return Blank(size, lines.labels)
    return np.frombuffer(lines, np.uint8).reshape(-1, line.length)[:, : line.data].flatten()[:size].data
