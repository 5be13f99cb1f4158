"""A flow file's numbers, as spreadsheets and people write them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import parse_clock_time, parse_size
from fabriclab.orchestrator.files.flow_columns import PLAIN_NUMBERS, ColumnKind, FlowColumn, is_unit

_NUMBER_AND_UNIT = re.compile(r"([\d.,' \u2019]*\d(?:[eE][-+]?\d+)?)\s*([^\d.,]*)")
# One comma or point before three digits is a thousands separator in some countries and a fraction in others.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Thousands in groups, with any decimals after another mark: 1,234,567.5 or 1 234,5.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+(?:[eE][-+]?\d+)?")
_DIGITS_AND_UNIT = re.compile(r"(?P<digits>\d+)(?:\.\d+)? ?(?P<unit>[^\W\d]{0,5})")
_LONGEST_NUMBER = 80


class Notation(NamedTuple):
    separator: str
    # A point or a comma, if the file's numbers show which it uses.
    decimal_mark: str | None


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The mark that the numbers which leave no doubt use, such as 4,5 or 0.125, provided that they agree."""
    fractions = (re.fullmatch(r"(\d+([.,])\d+) ?[^\W\d]*", cell[:_LONGEST_NUMBER]) for cell in cells)
    marks = {fraction[2] for fraction in fractions if fraction and not _AMBIGUOUS.fullmatch(fraction[1])}
    return marks.pop() if len(marks) == 1 else None


def parse_rank(cell: str, ranks: int) -> int:
    number = -1.0
    # A spreadsheet may write a whole number as 3.00 or 3E+00.
    if re.fullmatch(r"\d{1,9}([.,]\d{1,2})?|\d([.,]\d+)?[eE]\+?\d\d?", cell):
        number = float(cell.replace(",", "."))
    if number.is_integer() and 0 <= number < ranks:
        return int(number)
    if named := re.fullmatch(r"(?i)(?:xpu|nic|gpu|rank|node|host)[ _-]?(\d{1,9})", cell):
        raise ConfigError(
            f"'{cell}' is a name, and flows join ranks; write the rank's number, as in {named[1]}"
        )
    raise ConfigError(f"'{cell:.40}' is not a rank; use 0 to {ranks - 1}")


def parse_quantity(cell: str, column: FlowColumn, notation: Notation) -> int:
    """Parses a size or a start. A unit in the cell wins over the column's."""
    if column.kind is ColumnKind.START and not cell:
        return 0
    parts = _NUMBER_AND_UNIT.fullmatch(cell) if len(cell) <= _LONGEST_NUMBER else None
    if parts:
        number, own_unit = parts.groups()
        if _AMBIGUOUS.fullmatch(number):
            number = _disambiguate(number, own_unit, column, notation)
        elif grouped := _GROUPED.fullmatch(number):
            number = number.replace(grouped[1], "").replace(",", ".")
        elif _DECIMAL_COMMA.fullmatch(number):
            number = number.replace(",", ".")
        cell = number + (own_unit or column.unit)
    return parse_size(cell) if column.kind is ColumnKind.SIZE else parse_clock_time(cell)


def _disambiguate(number: str, own_unit: str, column: FlowColumn, notation: Notation) -> str:
    """Reads the like of 4,096 and 1.500 where the rest of the file leaves no doubt."""
    unit = (own_unit or column.unit).lower()
    counts_bytes = column.kind is ColumnKind.SIZE and unit in ("", "b", "byte", "bytes")
    mark = number[-4]
    decimal_mark = notation.decimal_mark
    # Spreadsheets separate with semicolons where the comma is decimal. A unit in the cell was typed by hand.
    presumes_a_point = notation.separator != ";" or bool(own_unit)
    if decimal_mark is None and presumes_a_point and (mark == "." or counts_bytes):
        decimal_mark = "."
    if decimal_mark is not None and mark != decimal_mark:
        return number.replace(mark, "")
    if mark == decimal_mark and not counts_bytes:
        return number.replace(",", ".")
    raise ConfigError(f"{number} could be a fraction or have a thousands separator; write plain digits")


def refuse_a_split_number(cells: list[str], columns: list[FlowColumn]) -> None:
    """Refuses a row in which a comma may have split a number, as it makes two cells of 4,096.

    A size of 4 beside an id of 100 is ordinary, so more evidence is needed: a leading zero in the second
    cell, or a number that has been pushed into a column of notes.
    """
    for index, (column, cell, following) in enumerate(zip(columns[:-1], cells, cells[1:], strict=False)):
        if column.kind not in (ColumnKind.SIZE, ColumnKind.START) or not re.fullmatch(r"\d{1,3}", cell):
            continue
        rest = _DIGITS_AND_UNIT.fullmatch(following)
        if not rest:
            continue
        if rest["unit"] not in ("", "K", "M", "G") and not is_unit(rest["unit"]):
            continue
        if len(rest["digits"]) == 3 and cell != "0":
            later = zip(columns[index + 1 :], cells[index + 1 :], strict=False)
            notes = [text for each, text in later if each.kind is ColumnKind.NOTE]
            is_split = following.startswith("0") or any(map(_DIGITS_AND_UNIT.fullmatch, notes))
        else:
            # Only a number with a unit can have decimals.
            is_split = columns[index + 1].kind is ColumnKind.NOTE and bool(rest["unit"] or column.unit)
        if is_split:
            raise ConfigError(
                f"{column.heading}: {cell},{following:.20} could be one number that the comma has split; "
                f"{PLAIN_NUMBERS}, or if it is not, put a unit after {cell}"
            )
