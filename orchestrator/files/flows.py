"""A flow file: a table with the columns src, dst, size and optionally start."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.units import exact_time, parse_size, parse_time
from fabriclab.nodes.jobs.spec import Flow
from fabriclab.orchestrator.files.text import read_text

MAX_FLOWS = 100_000
_MAX_FILE_BYTES = 32 * 2**20
_COLUMNS = ("src", "dst", "size", "start")
# While one of ours is missing, any other column could be it by another name.
_REMARKS = ("", "id", "name", "label", "note", "notes", "comment", "comments")
_SEPARATORS = ",;\t| "
_TITLE_LINES = 20
# Not a spreadsheet's error value, such as #N/A or #DIV/0!: skipping that row would lose a flow.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
# Nor a row's own label, such as #1, where the first column is not one of ours.
_COMMENT_BUT_NOT_LABEL = re.compile(r"\s*#(?!\S*[,;\t|])")


def read_flows(path: Path, ranks: int) -> list[Flow]:
    lines = read_text(path, _MAX_FILE_BYTES).split("\n")
    first, separator = _find_header(path, lines)
    rows = _rows(path, lines, first, separator)
    header = _check_header(f"{path}:{first + 1}", next(rows)[1], separator)
    parsers: dict[str, Callable[[str], int]] = {
        "src": lambda cell: _rank(cell, ranks),
        "dst": lambda cell: _rank(cell, ranks),
        "size": _size,
        "start": lambda cell: parse_time(cell or 0),
    }
    flows = []
    for line, cells in rows:
        if not any(cells) or _names(cells) == header:
            continue
        if any(cells[len(header) :]):
            raise ConfigError(
                f"{path}:{line}: has {len(cells)} values but the header has {len(header)}; "
                "write numbers with a decimal point and no thousands separator"
            )
        row, fields = dict(zip(header, cells, strict=False)), []
        for column, parse in parsers.items():
            try:
                fields.append(parse(row.get(column, "")))
            except ConfigError as error:
                raise ConfigError(f"{path}:{line}: {column}: {error}") from None
        flows.append(Flow(*fields))
        if len(flows) > MAX_FLOWS:
            raise ConfigError(f"{path}:{line}: more than {MAX_FLOWS:,} flows; split the file")
    if not flows:
        raise ConfigError(f"{path}:{first + 1}: no flows follow the header; add a row such as 0,1,1MiB")
    return flows


def flows_as_text(flows: Iterable[Flow]) -> str:
    rows = (f"{flow.src},{flow.dst},{flow.size},{flow.start and exact_time(flow.start)}\n" for flow in flows)
    return ",".join(_COLUMNS) + "\n" + "".join(rows)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip("#\"' \t").lower() for cell in cells]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The line and separator that give the most of our column names. Titles may stand above it."""
    written = [number for number, line in enumerate(lines) if line.strip(_SEPARATORS)]
    plain = [number for number in written if not _COMMENT.match(lines[number])]
    for candidates in (plain[:_TITLE_LINES], written[:_TITLE_LINES]):
        for number in candidates:
            found = {
                each: len(set(_names(lines[number].split(each))) & set(_COLUMNS)) for each in _SEPARATORS
            }
            separator = max(found, key=found.__getitem__)
            # Spaces also separate the words of a title, so they need more evidence.
            if found[separator] >= (3 if separator == " " else 2):
                return number, separator
    problem = "no header" if written else "the file is empty"
    raise ConfigError(f"{path}:1: {problem}; start it with the line src,dst,size")


def _rows(path: Path, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    comment = _COMMENT if _names(lines[first].split(separator))[0] in _COLUMNS else _COMMENT_BUT_NOT_LABEL
    # A comment may hold a lone quote, which would swallow the rows below it.
    body = [
        re.sub(r"^\s*#\s*(?=\w)", "", lines[first]).lstrip(" "),
        *("" if comment.match(line) else line for line in lines[first + 1 :]),
    ]
    text = io.StringIO("\n".join(re.sub(r'" +(?=[,;\t|]|$)', '"', line) for line in body))
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield first + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ConfigError(f"{path}:{first + reader.line_num}: {error}; check its quotes") from None


def _check_header(place: str, cells: list[str], separator: str) -> list[str]:
    header = _names(cells)
    for name in header:
        if separator == " " and name not in ("", *_COLUMNS):
            raise ConfigError(f"{place}: {name}: the unit of '4 MiB' could end up here; separate with commas")
        if name not in _COLUMNS + _REMARKS and not set(_COLUMNS) <= set(header):
            raise ConfigError(f"{place}: {name}: unknown column; {suggest(name, (*_COLUMNS, 'note'))}")
        if name in _COLUMNS and header.count(name) > 1:
            raise ConfigError(f"{place}: {name}: duplicate column; keep one")
    for name in _COLUMNS[:3]:
        if name not in header:
            raise ConfigError(f"{place}: {name}: the column is missing; add it")
    return header


def _rank(cell: str, ranks: int) -> int:
    number = float(cell) if re.fullmatch(r"\d{1,9}(\.\d{1,2})?|[\d](\.\d+)?[eE]\+?\d\d?", cell) else -1.0
    if not (number.is_integer() and 0 <= number < ranks):
        raise ConfigError(f"'{cell:.40}' is not a rank; use 0 to {ranks - 1}")
    return int(number)


def _size(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
        raise ConfigError(f"{cell} could be a fraction or have a thousands separator; write plain digits")
    return parse_size(cell)
