"""Reads a trace of faults: a table with a row for the start of each fault, and one for its end."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.core.units import parse_time
from fabriclab.orchestrator.files.flow_cells import decimal_mark_of
from fabriclab.orchestrator.files.text import read_text

_MAX_FILE_BYTES = 32 * 2**20
_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
_HEADER = "server,day,event"
# The columns that are needed, each with the headings that it may have.
_HEADINGS = {"server": ("server", "host", "node", "part"), "day": ("day", "days"), "event": ("event",)}
# These say what the fault was, in this order.
_NOTES = ("class", "what")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass
class TracedFault:
    # The server's number or name, or the name of another part.
    where: str
    start: int
    # None if the trace ends first.
    end: int | None
    note: str
    line: int


@dataclass(frozen=True)
class FaultTrace:
    path: Path
    # In the order of their starts.
    faults: list[TracedFault]
    # The time of its last row.
    length: int


@dataclass(frozen=True)
class _Row:
    time: int
    is_end: bool
    where: str
    note: str
    line: int


def read_fault_trace(path: Path) -> FaultTrace:
    # A fault may end at the very time at which it starts, so starts come first.
    rows = sorted(_rows(path), key=lambda row: (row.time, row.is_end))
    if not rows:
        raise ConfigError(f"{path}: no faults follow the header; add a row such as 0,1.5,start")
    faults = []
    open_at: dict[str, list[TracedFault]] = defaultdict(list)
    for row in rows:
        still_open = open_at[row.where]
        if not row.is_end:
            faults.append(TracedFault(row.where, start=row.time, end=None, note=row.note, line=row.line))
            still_open.append(faults[-1])
        elif still_open:
            # The faults of one server may overlap, and then the notes tell which of them has ended.
            ended = next((fault for fault in still_open if fault.note == row.note), still_open[0])
            ended.end = row.time
            still_open.remove(ended)
        else:
            raise ConfigError(
                f"{path}:{row.line}: event: a fault of '{row.where:.40}' ends, but none has started by then; "
                "add its start, or remove the row"
            )
    return FaultTrace(path, faults, length=rows[-1].time)


def _rows(path: Path) -> Iterator[_Row]:
    lines = read_text(path, _MAX_FILE_BYTES).split("\n")
    first, separator = _find_header(path, lines)
    (_, headings), *table = _cells(path, lines, first, separator)
    headings = _bare(headings)
    with option(f"{path}:{first + 1}"):
        server, day, event = (_column(name, headings) for name in _HEADINGS)
    notes = [headings.index(name) for name in _NOTES if name in headings]
    has_decimal_points = decimal_mark_of(cells[day] for _, cells in table if day < len(cells)) == "."
    for line, written in table:
        if _bare(written) == headings:
            continue
        cells = written + [""] * (len(headings) - len(written))
        with option(f"{path}:{line}"):
            word = cells[event].lower()
            if word not in ("start", "end"):
                raise ConfigError(f"event: expected start or end, not '{cells[event]:.40}'")
            if not cells[server]:
                raise ConfigError(f"{headings[server]}: is empty; give a server's number or a part's name")
            with option(headings[day]):
                time = _time_in(cells[day], has_decimal_points=has_decimal_points)
        note = ": ".join(cells[index] for index in notes if cells[index])
        yield _Row(time, is_end=word == "end", where=_normal_name(cells[server]), note=note, line=line)


def _bare(cells: list[str]) -> list[str]:
    return [cell.strip("#\"' \t").lower() for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The index of the header's line, and its separator. Titles may stand above it."""
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for separator in _SEPARATORS:
            cells = set(_bare(line.split(separator)))
            if sum(not cells.isdisjoint(names) for names in _HEADINGS.values()) >= 2:
                return index, separator
            if not cells.isdisjoint(("start", "end")) and any(cell[:1].isdecimal() for cell in cells):
                raise ConfigError(f"{path}:{index + 1}: no header comes before this row; add {_HEADER}")
    raise ConfigError(
        f"{path}:1: no header names the columns of a trace; start it with the line {_HEADER}, "
        "or for a file of rates, end its name with .yaml"
    )


def _cells(path: Path, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The header and each row below it that is neither blank nor a comment, with the number of its line."""
    body = [lines[first], *("" if line.lstrip().startswith("# ") else line for line in lines[first + 1 :])]
    text = io.StringIO("\n".join(re.sub(r'" +(?=[,;\t|]|$)', '"', line) for line in body))
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise ConfigError(f"{path}:{first + reader.line_num}: {error}; check its quotes") from None


def _column(name: str, headings: list[str]) -> int:
    found = [index for index, heading in enumerate(headings) if heading in _HEADINGS[name]]
    if not found:
        raise ConfigError(f"{name}: the column is missing; a trace needs {_HEADER}")
    if len(found) > 1:
        raise ConfigError(f"{headings[found[1]]}: duplicate column, beside '{headings[found[0]]}'; keep one")
    return found[0]


def _normal_name(cell: str) -> str:
    """A spreadsheet may write the number 7 as 7.0 or 007."""
    number = re.fullmatch(r"(\d{1,9})([.,]0{1,2})?", cell)
    return str(int(number[1])) if number else cell.lower()


def _time_in(cell: str, *, has_decimal_points: bool) -> int:
    """A bare number counts days. Where no number has a decimal point, a comma stands for one."""
    number = cell if has_decimal_points else cell.replace(",", ".")
    try:
        return parse_time(f"{number}d" if _NUMBER.fullmatch(number) else number)
    except ConfigError:
        raise ConfigError(
            f"expected the days since the trace began, such as 3.25, or a time such as 78h, not '{cell:.40}'"
        ) from None
