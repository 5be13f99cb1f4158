"""Figures and tables for a person to read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

WIDTH = 120
_GAP = "  "


class Column(NamedTuple):
    cells: list[str]
    is_text: bool = False

    @property
    def width(self) -> int:
        return max(map(len, self.cells))

    def padded_cells(self) -> list[str]:
        """Text is aligned to the left, and figures to the right."""
        width = self.width
        return [cell.ljust(width) if self.is_text else cell.rjust(width) for cell in self.cells]


def figure(value: float | None) -> str:
    """To three digits or the whole number, whichever says more. An unknown one is a dash."""
    if value is None:
        return "-"
    if abs(value) < 1e-4:
        return f"{value:.3g}"
    text = f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def table(labels: list[Column], figures: list[Column]) -> Iterator[str]:
    """What does not fit `WIDTH` goes on in a table below, under the same labels."""
    blocks = [list(labels)]
    for column in figures:
        width = sum(each.width + len(_GAP) for each in blocks[-1]) + column.width
        if width > WIDTH and len(blocks[-1]) > len(labels):
            blocks.append(list(labels))
        blocks[-1].append(column)
    for number, block in enumerate(blocks):
        if number:
            yield ""
        padded = [column.padded_cells() for column in block]
        yield from (_GAP.join(line).rstrip() for line in zip(*padded, strict=True))
