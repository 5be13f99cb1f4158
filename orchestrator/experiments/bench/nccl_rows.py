"""One row of the table of nccl-tests, among whatever launchers and NCCL itself print around it.

A row is `size count type [redop] [root]`, then `time algbw busbw wrong` out of place and again in place.
It is looked for anywhere in a line, so no prefix needs to be known. Columns vary between versions, but only
the right reading makes the size, the time and the bandwidth agree.
"""

from __future__ import annotations

import itertools
import re
from decimal import Decimal
from typing import NamedTuple

_START = re.compile(r"(?<![\w.,])(\d{1,16}) (\d{1,16}) ([a-z]\w*)(?: ([a-z]\w*))?", re.ASCII)
_TYPE = re.compile(r"u?int\d*|half|double|b?float\d*|fp?\d\w*")
_CELL = re.compile(r"-1|n/a|\d{1,12}(\.\d{1,9})?(e[+-]\d\d)?", re.ASCII)
_TIME_AGREES_WITHIN = 0.03
# The last column is a count of wrong elements, or in old versions the largest difference.
_WRONG_FROM = 0.5
# The columns of one measurement: the usual four, and eight with statistics of the iterations.
_USUAL_COLUMNS = 4
_WIDE_COLUMNS = 8


class Printed(NamedTuple):
    """A figure, and how far printing may have rounded it."""

    value: float
    rounding: float

    @classmethod
    def of(cls, cell: str) -> Printed:
        return cls(float(cell), 0.5 * 10.0 ** int(Decimal(cell).as_tuple().exponent))


class RowStart(NamedTuple):
    """What nccl-tests prints of a row before it runs the collective."""

    line: int
    size: int
    elements: int
    dtype: str
    # As printed: `none` in new versions where old ones have no such cell.
    redop: str | None
    # The numbers that follow in its line.
    cells: list[str]

    @property
    def has_known_type(self) -> bool:
        return bool(_TYPE.fullmatch(self.dtype))


class Measured(NamedTuple):
    line: int
    size: int
    elements: int
    dtype: str
    redop: str | None
    root: int | None
    time_us: float
    algbw: Printed
    busbw: Printed
    is_wrong: bool
    # None if nothing was checked. Only alltoall and sendrecv check out of place and not in place.
    is_checked_in_place: bool | None

    @property
    def op(self) -> str | None:
        return None if self.redop == "none" else self.redop


def _leading_cells(words: list[str]) -> list[str]:
    return list(itertools.takewhile(_CELL.fullmatch, words))


def row_start(number: int, line: str) -> RowStart | None:
    """`line` is in lower case, with single blanks."""
    for found in _START.finditer(line):
        if line[: found.start()].rstrip().endswith("#"):
            return None
        start = RowStart(
            line=number,
            size=int(found[1]),
            elements=int(found[2]),
            dtype=found[3],
            redop=found[4],
            cells=_leading_cells(line[found.end() :].split()),
        )
        # Otherwise these were two numbers and a word of a prefix, such as a date.
        if start.has_known_type or measured(start):
            return start
    return None


def figures_in(line: str) -> list[str]:
    """The measurements of a row that was interrupted, if this line has them."""
    for are_cells, words in itertools.groupby(line.split(), lambda word: bool(_CELL.fullmatch(word))):
        cells = list(words)
        if are_cells and len(cells) >= _USUAL_COLUMNS:
            # One too many is the end of a prefix, such as a line's number.
            return cells[1:] if len(cells) % _USUAL_COLUMNS == 1 else cells
    return []


def measured(start: RowStart) -> Measured | None:
    """None if the row is not whole."""
    cells = start.cells
    if cells and re.fullmatch(r"-1|\d{1,6}", cells[0]):
        root = None if cells[0] == "-1" else int(cells[0])
        if row := _reading(start, root, cells[1:]):
            return row
    return _reading(start, None, cells)


def _reading(start: RowStart, root: int | None, cells: list[str]) -> Measured | None:
    if len(cells) < _USUAL_COLUMNS or not {"-1", "n/a"}.isdisjoint(cells[:3]):
        return None
    time, algbw, busbw = map(Printed.of, cells[:3])
    if not 1e-3 < time.value < 1e12 or (algbw.value and not start.size):
        return None
    rate = start.size / time.value / 1000
    # From 10 s up a time is printed with two digits, and the bandwidth may tell it better.
    time_rounding = time.rounding / time.value if "e" in cells[0] else 0
    if abs(rate - algbw.value) > rate * (_TIME_AGREES_WITHIN + time_rounding) + 2 * algbw.rounding:
        return None
    time_us = time.value
    if algbw.rounding < algbw.value * time_rounding:
        time_us = start.size / algbw.value / 1000
    width = _WIDE_COLUMNS if len(cells) >= 2 * _WIDE_COLUMNS else _USUAL_COLUMNS
    checks = cells[3 : 2 * width : width]
    tells_checks = len(checks) == 2 and checks[0] != "n/a"
    return Measured(
        line=start.line,
        size=start.size,
        elements=start.elements,
        dtype=start.dtype,
        redop=start.redop,
        root=root,
        time_us=time_us,
        algbw=algbw,
        busbw=busbw,
        is_wrong=any(check != "n/a" and float(check) >= _WRONG_FROM for check in checks),
        is_checked_in_place=checks[1] != "n/a" if tells_checks else None,
    )
