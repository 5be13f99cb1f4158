"""Reads a flow file: a table with the columns src, dst, size and optionally start.

People make these in spreadsheets, so titles, other columns, comments and any usual separator are accepted.
But whatever could change the traffic if it were skipped or misread is refused.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import exact_time
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.flow_cells import (
    Notation,
    decimal_mark_of,
    parse_quantity,
    parse_rank,
    refuse_a_split_number,
)
from fabriclab.orchestrator.files.flow_columns import (
    PLAIN_NUMBERS,
    READ_KINDS,
    REQUIRED_KINDS,
    ColumnKind,
    FlowColumn,
    check_skipped,
    column_headed,
    columns_of,
    is_unit,
    size_unit_in,
)
from fabriclab.orchestrator.files.text import read_text

MAX_FLOWS = 100_000
_MAX_FILE_BYTES = 32 * 2**20
_SEPARATORS = ",;\t| "
_TITLE_LINES = 20
# As many as a spreadsheet has.
_MAX_COLUMNS = 16_384
# A line that starts with a spreadsheet's error value, such as #N/A, is no comment: skipping it would lose a
# flow.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
# Where the first column is not one that is read, a row's own label, such as #1, is no comment either.
_COMMENT_BUT_NOT_LABEL = re.compile(r"\s*#(?!\S*[,;\t|])")
# A comment at the end of a row needs a space, so that neither an error value nor a narrow cell's #### is one.
_COMMENT_IN_A_CELL = re.compile(r" #|^# |^#$")
# Markdown's line under a table's header, and its fence around a block.
_RULE = re.compile(r":?-{2,}:?|:-:?|-:|```")
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum):?")
_TOO_MANY = f"more than {MAX_FLOWS:,} flows; split the file"
_ROW_OF_UNITS = "is a row of units; put them in the header, as in 'size (KiB),start (us)'"


def read_flows(path: Path, ranks: int) -> list[Flow]:
    lines = read_text(path, _MAX_FILE_BYTES).split("\n")
    first, separator = _find_header(path, lines)
    (_, headings), *rows = _rows(path, lines, first, separator)
    with _at(path, first + 1):
        table = _Table(headings, [cells for _, cells in rows], separator, ranks)
    for line, title in enumerate(lines[:first], 1):
        with _at(path, line):
            table.check_stated_unit(title)
            if title and not _COMMENT.match(title):
                table.check_title(_split(title, separator))
    flows = []
    for line, cells in rows:
        with _at(path, line):
            flow = table.flow_in(cells)
        if flow is not None:
            flows.append(flow)
        if len(flows) > MAX_FLOWS:
            raise ConfigError(f"{path}:{line}: {_TOO_MANY}")
    if not flows:
        raise ConfigError(f"{path}:{first + 1}: no flows follow the header; add a row such as 0,1,1MiB")
    return flows


def flows_as_text(flows: Iterable[Flow]) -> str:
    lines = [",".join(kind.value for kind in READ_KINDS)]
    for flow in flows:
        start = exact_time(flow.start) if flow.start else "0"
        lines.append(f"{flow.src},{flow.dst},{flow.size},{start}")
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def _at(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}:{line}: {error}") from None


def _split(line: str, separator: str) -> list[str]:
    """Splits without regard to quotes, for lines that need not be part of the table."""
    cells = line.split(None if separator == " " else separator, _MAX_COLUMNS)
    return [cell.strip("\"' \t") for cell in cells]


class _Header(NamedTuple):
    """A line that could be the header. Of several, the one that sorts first is taken."""

    missing_columns: int
    other_words: int
    is_comment: bool
    line_index: int
    separator_index: int


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The index of the header's line, and its separator. Titles may stand above it."""
    written = [number for number, line in enumerate(lines) if line.strip(_SEPARATORS)]
    plain = (number for number in written if not _COMMENT.match(lines[number]))
    candidates = []
    for number in {*itertools.islice(plain, _TITLE_LINES), *written[:_TITLE_LINES]}:
        for preference, separator in enumerate(_SEPARATORS):
            cells = [cell for cell in _split(lines[number], separator) if cell]
            kinds = [column_headed(cell).kind for cell in cells]
            found = set(kinds).intersection(READ_KINDS)
            # Spaces also separate the words of a title, so they need more evidence.
            needed = 3 if separator == " " else 2
            if len(found) >= needed:
                header = _Header(
                    missing_columns=len(set(REQUIRED_KINDS) - found),
                    other_words=len(kinds) - len(found) if separator == " " else 0,
                    is_comment=bool(_COMMENT.match(lines[number])),
                    line_index=number,
                    separator_index=preference,
                )
                candidates.append(header)
    if not written:
        raise ConfigError(f"{path}:1: the file is empty; start it with the line src,dst,size")
    if not candidates:
        raise ConfigError(
            f"{path}:1: no header that names src, dst and size in its first {_TITLE_LINES} lines; "
            "start it with the line src,dst,size"
        )
    best = min(candidates)
    return best.line_index, _SEPARATORS[best.separator_index]


def _rows(path: Path, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The header and each row below it that is not blank, with the number of its line."""
    header = re.sub(r"^\s*#\s*(?=\w)", "", lines[first]).lstrip(" ")
    if separator == " ":
        # The unit of `size (KiB)` is no column of its own.
        header = re.sub(r"(?<=\w) +(?=[(\[])", "", header)
    starts_with_ours = column_headed(_split(header, separator)[0]).kind in READ_KINDS
    comment = _COMMENT if starts_with_ours else _COMMENT_BUT_NOT_LABEL
    # A comment may hold a lone quote, which would swallow the rows below it.
    body = [header, *("" if comment.match(line) else line for line in lines[first + 1 :])]
    # The strict reader refuses spaces after a closing quote, so those are removed.
    text = io.StringIO("\n".join(re.sub(r'" +(?=[,;\t|]|$)', '"', line) for line in body))
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for count, cells in enumerate(row for row in reader if any(row)):
            # The exact count comes later, since some rows are no flows.
            if count > 2 * MAX_FLOWS:
                raise ConfigError(f"{path}:{first + reader.line_num}: {_TOO_MANY}")
            yield first + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ConfigError(f"{path}:{first + reader.line_num}: {error}; check its quotes") from None


def _bare(cells: list[str]) -> list[str]:
    return [cell.strip("#\"' \t").lower() for cell in cells]


class _Table:
    def __init__(self, headings: list[str], rows: list[list[str]], separator: str, ranks: int) -> None:
        if len(headings) > _MAX_COLUMNS:
            raise ConfigError(f"has more than {_MAX_COLUMNS:,} columns; keep src, dst, size and start")
        self._headings = _bare(headings)
        self._columns = columns_of(headings)
        self._ranks = ranks
        self._index_of = {
            each.kind: index for index, each in enumerate(self._columns) if each.kind in READ_KINDS
        }
        numbers = (self._cell(cells, kind) for cells in rows for kind in (ColumnKind.SIZE, ColumnKind.START))
        self._notation = Notation(separator, decimal_mark_of(numbers))
        self._has_bare_sizes = not self._columns[self._index_of[ColumnKind.SIZE]].unit and any(
            self._cell(cells, ColumnKind.SIZE)[-1:].isdecimal() for cells in rows
        )
        if separator == " ":
            self._refuse_other_columns()

    def _refuse_other_columns(self) -> None:
        for column in self._columns:
            if column.heading and column.kind not in READ_KINDS:
                problem = "the unit of '4 MiB' could end up here; separate with commas"
                raise ConfigError(f"{column.heading}: {problem}")

    def check_stated_unit(self, title: str) -> None:
        """Refuses a title or comment that gives sizes a unit, which they would otherwise be read without."""
        if self._has_bare_sizes and (unit := size_unit_in(title)):
            raise ConfigError(f"says that sizes are in {unit}; put that in the header, as 'size ({unit})'")

    def check_title(self, cells: list[str]) -> None:
        """Refuses a line above the header, if skipping it would change the traffic."""
        src, dst, size, start = (self._cell(cells, kind) for kind in READ_KINDS)
        if all(re.fullmatch(r"\d+([.,]0+)?", rank) for rank in (src, dst)) and size[:1].isdecimal():
            raise ConfigError("is a flow, but stands above the header; move the header to the top")
        if not (src or dst) and (is_unit(size) or is_unit(start)):
            raise ConfigError(_ROW_OF_UNITS)

    def flow_in(self, cells: list[str]) -> Flow | None:
        """None for a row that is blank, a rule, or the header again."""
        if all(not cell or _RULE.fullmatch(cell) for cell in cells) or _bare(cells) == self._headings:
            return None
        cells = self._without_comment(cells)
        self._refuse_other_rows(cells)
        if any(cells[len(self._columns) :]):
            raise ConfigError(
                f"has {len(cells)} values but the header has {len(self._columns)}; {PLAIN_NUMBERS}"
            )
        if self._notation.separator == ",":
            refuse_a_split_number(cells, self._columns)
        for column, cell in zip(self._columns, cells, strict=False):
            check_skipped(column, cell, has_start=ColumnKind.START in self._index_of)
        values = {kind: self._value(cells, index) for kind, index in self._index_of.items()}
        return Flow(
            values[ColumnKind.SRC],
            values[ColumnKind.DST],
            values[ColumnKind.SIZE],
            values.get(ColumnKind.START, 0),
        )

    def _cell(self, cells: list[str], kind: ColumnKind) -> str:
        index = self._index_of.get(kind, len(cells))
        return cells[index] if index < len(cells) else ""

    def _without_comment(self, cells: list[str]) -> list[str]:
        """Cuts a comment off the end of a row. In a column of text, a # is part of the text."""
        for index, cell in enumerate(cells):
            may_have_one = index >= len(self._columns) or self._columns[index].kind in READ_KINDS
            if may_have_one and (comment := _COMMENT_IN_A_CELL.search(cell)):
                return [*cells[:index], cell[: comment.start()].strip()]
        return cells

    def _refuse_other_rows(self, cells: list[str]) -> None:
        """Refuses a row of totals or of units."""
        src, dst, size, start = (self._cell(cells, kind) for kind in READ_KINDS)
        has_ranks = src[:1].isdecimal() and dst[:1].isdecimal()
        # A spreadsheet adds up the ranks too, and puts its label first.
        possible_labels = cells[:1] if has_ranks else cells
        if any(map(_TOTAL.fullmatch, possible_labels)):
            raise ConfigError("is a total, not a flow; remove the row")
        if not has_ranks and any(is_unit(cell.strip("()[]")) for cell in (size, start)):
            raise ConfigError(_ROW_OF_UNITS)

    def _value(self, cells: list[str], index: int) -> int:
        column = self._columns[index]
        try:
            if index >= len(cells):
                raise ConfigError(_lacking(column))
            if column.kind in (ColumnKind.SRC, ColumnKind.DST):
                return parse_rank(cells[index], self._ranks)
            return parse_quantity(cells[index], column, self._notation)
        except ConfigError as error:
            raise ConfigError(f"{column.heading}: {error}") from None


def _lacking(column: FlowColumn) -> str:
    example = ", which may be 0" if column.kind is ColumnKind.START else ""
    return f"the row ends before this column, as if it was cut short; give it a value{example}"
