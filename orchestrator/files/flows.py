"""A flow file: a table with the columns src, dst, size and optionally start."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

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
    READ,
    REQUIRED,
    FlowColumn,
    Kind,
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
# Not a spreadsheet's error value, such as #N/A or #DIV/0!: skipping that row would lose a flow.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
# Nor a row's own label, such as #1, where the first column is not one of ours.
_COMMENT_BUT_NOT_LABEL = re.compile(r"\s*#(?!\S*[,;\t|])")
# After a row. It needs a space, so that the #### of a narrow cell, or any error value, is none.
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
    rows = (f"{flow.src},{flow.dst},{flow.size},{flow.start and exact_time(flow.start)}\n" for flow in flows)
    return ",".join(kind.value for kind in READ) + "\n" + "".join(rows)


@contextlib.contextmanager
def _at(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}:{line}: {error}") from None


def _split(line: str, separator: str) -> list[str]:
    """Without regard to quotes, for lines that need not be part of the table."""
    cells = line.split(None if separator == " " else separator, _MAX_COLUMNS)
    return [cell.strip("\"' \t") for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The line and separator that give the most of the required columns. Titles may stand above it."""
    written = [number for number, line in enumerate(lines) if line.strip(_SEPARATORS)]
    plain = (number for number in written if not _COMMENT.match(lines[number]))
    candidates = []
    for number in {*itertools.islice(plain, _TITLE_LINES), *written[:_TITLE_LINES]}:
        for preference, separator in enumerate(_SEPARATORS):
            cells = [cell for cell in _split(lines[number], separator) if cell]
            kinds = [column_headed(cell).kind for cell in cells]
            found = set(kinds).intersection(READ)
            # Spaces also separate the words of a title, so they need more evidence.
            if len(found) >= (3 if separator == " " else 2):
                other_words = len(kinds) - len(found) if separator == " " else 0
                is_comment = bool(_COMMENT.match(lines[number]))
                missing = len(set(REQUIRED) - found)
                candidates.append((missing, other_words, is_comment, number, preference))
    if not written:
        raise ConfigError(f"{path}:1: the file is empty; start it with the line src,dst,size")
    if not candidates:
        raise ConfigError(
            f"{path}:1: no header that names src, dst and size in its first {_TITLE_LINES} lines; "
            "start it with the line src,dst,size"
        )
    *_, number, preference = min(candidates)
    return number, _SEPARATORS[preference]


def _rows(path: Path, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    header = re.sub(r"^\s*#\s*(?=\w)", "", lines[first]).lstrip(" ")
    if separator == " ":
        # The unit of `size (KiB)` is no column of its own.
        header = re.sub(r"(?<=\w) +(?=[(\[])", "", header)
    starts_with_ours = column_headed(_split(header, separator)[0]).kind in READ
    comment = _COMMENT if starts_with_ours else _COMMENT_BUT_NOT_LABEL
    # A comment may hold a lone quote, which would swallow the rows below it.
    body = [header, *("" if comment.match(line) else line for line in lines[first + 1 :])]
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
        self._place_of = {each.kind: place for place, each in enumerate(self._columns) if each.kind in READ}
        numbers = (self._cell(cells, kind) for cells in rows for kind in (Kind.SIZE, Kind.START))
        self._notation = Notation(separator, decimal_mark_of(numbers))
        self._has_bare_sizes = not self._columns[self._place_of[Kind.SIZE]].unit and any(
            self._cell(cells, Kind.SIZE)[-1:].isdecimal() for cells in rows
        )
        for column in self._columns if separator == " " else ():
            if column.heading and column.kind not in READ:
                problem = "the unit of '4 MiB' could end up here; separate with commas"
                raise ConfigError(f"{column.heading}: {problem}")

    def check_stated_unit(self, title: str) -> None:
        """Refuses a title or comment that gives sizes a unit, which they would otherwise be read without."""
        if self._has_bare_sizes and (unit := size_unit_in(title)):
            raise ConfigError(f"says that sizes are in {unit}; put that in the header, as 'size ({unit})'")

    def check_title(self, cells: list[str]) -> None:
        """Refuses a line above the header, if skipping it would change the traffic."""
        src, dst, size, start = (self._cell(cells, kind) for kind in READ)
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
            check_skipped(column, cell, has_start=Kind.START in self._place_of)
        values = {kind: self._value(cells, place) for kind, place in self._place_of.items()}
        return Flow(values[Kind.SRC], values[Kind.DST], values[Kind.SIZE], values.get(Kind.START, 0))

    def _cell(self, cells: list[str], kind: Kind) -> str:
        place = self._place_of.get(kind, len(cells))
        return cells[place] if place < len(cells) else ""

    def _without_comment(self, cells: list[str]) -> list[str]:
        """In a column of text, a # is part of the text."""
        for place, cell in enumerate(cells):
            may_have_one = place >= len(self._columns) or self._columns[place].kind in READ
            if may_have_one and (comment := _COMMENT_IN_A_CELL.search(cell)):
                return [*cells[:place], cell[: comment.start()].strip()]
        return cells

    def _refuse_other_rows(self, cells: list[str]) -> None:
        src, dst, size, start = (self._cell(cells, kind) for kind in READ)
        has_ranks = src[:1].isdecimal() and dst[:1].isdecimal()
        # A spreadsheet adds up the ranks too, and puts its label first.
        if any(_TOTAL.fullmatch(cell) for cell in (cells[:1] if has_ranks else cells)):
            raise ConfigError("is a total, not a flow; remove the row")
        if not has_ranks and any(is_unit(cell.strip("()[]")) for cell in (size, start)):
            raise ConfigError(_ROW_OF_UNITS)

    def _value(self, cells: list[str], place: int) -> int:
        column = self._columns[place]
        try:
            if place >= len(cells):
                raise ConfigError(_lacking(column))
            if column.kind in (Kind.SRC, Kind.DST):
                return parse_rank(cells[place], self._ranks)
            return parse_quantity(cells[place], column, self._notation)
        except ConfigError as error:
            raise ConfigError(f"{column.heading}: {error}") from None


def _lacking(column: FlowColumn) -> str:
    example = ", which may be 0" if column.kind is Kind.START else ""
    return f"the row ends before this column, as if it was cut short; give it a value{example}"
