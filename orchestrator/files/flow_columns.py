"""What each column of a flow file is, by its heading."""

from __future__ import annotations

import difflib
import enum
import re
from dataclasses import dataclass, replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import parse_size, parse_time


class ColumnKind(enum.Enum):
    SRC = "src"
    DST = "dst"
    SIZE = "size"
    START = "start"
    # Free text.
    NOTE = "note"
    # A flow's name or number, or what was measured of it.
    RECORD = "record"
    # It says something of the traffic that a flow cannot express.
    TRAFFIC = "traffic"
    UNKNOWN = "unknown"


REQUIRED_KINDS = (ColumnKind.SRC, ColumnKind.DST, ColumnKind.SIZE)
READ_KINDS = (*REQUIRED_KINDS, ColumnKind.START)
PLAIN_NUMBERS = "write numbers with a decimal point and no thousands separator"

_RANK = "( ?(rank|id|xpu|gpu|node|host|nic))?"
_TRAFFIC_WORDS = (
    "units?|count|repeats?|repetitions|times|iterations|iters|copies|rate|bandwidth|interval|period"
    "|priority|class|after|depends|dependency|dependencies|trigger|direction|bidirectional|enabled"
)
_RECORD_WORDS = (
    "id|no|nr|index|row|job|owner|user|date|year|status|result|ok|end|finish|completion|fct|duration"
    "|elapsed|latency|slowdown|throughput|goodput|drops|retransmits|retransmissions"
)
# A heading's words are joined by spaces before it is looked up here. The first to fit wins.
_HEADINGS = (
    (ColumnKind.SRC, f"(src|source|from|sender){_RANK}"),
    (ColumnKind.DST, f"(dst|dest|destination|to|receiver|target){_RANK}"),
    (ColumnKind.SIZE, "((flow|message|msg|transfer|payload|data) ?)?(size|length|len)|payload"),
    (ColumnKind.START, "(flow )?((start|begin|arrival)( ?time| at)?|time|timestamp|at)"),
    (ColumnKind.NOTE, "(note|comment)s?( .*)?"),
    (ColumnKind.TRAFFIC, f"(.* )?({_TRAFFIC_WORDS})( .*)?"),
    (ColumnKind.NOTE, "(.* )?(name|label|tag|description|remarks?)"),
    (ColumnKind.RECORD, f"(\\w+ )?({_RECORD_WORDS})( time)?|(flow|row) number|flow|unnamed 0"),
)
_IN_BRACKETS = re.compile(r"(.*?)\s*[(\[]\s*(?:in )?(.*?)\s*[)\]]")
_WORD = re.compile(r"[^\W_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{3})(?=[A-Z])")
_SIZE_UNIT = re.compile(r"(?i)[kmgt]?i?(b|bytes?)|((ki|me|gi|te)bi|kilo|mega|giga|tera)bytes?")
_TIME_UNIT = re.compile(r"(?i)[pnuμµm]?s(ec)?|(pico|nano|micro|milli)?seconds")
_SPELT_OUT = {
    "picoseconds": "ps",
    "nanoseconds": "ns",
    "microseconds": "us",
    "milliseconds": "ms",
    "seconds": "s",
    **{f"{prefix}bytes": f"{prefix[0].upper()}B" for prefix in ("kilo", "mega", "giga", "tera")},
    **{f"{prefix}bytes": f"{prefix[0].upper()}iB" for prefix in ("kibi", "mebi", "gibi", "tebi")},
}
_LONGEST_HEADING = 100


@dataclass(frozen=True)
class FlowColumn:
    heading: str
    kind: ColumnKind
    # The unit of those numbers in the column that have none of their own.
    unit: str = ""


def is_unit(text: str) -> bool:
    return bool(_SIZE_UNIT.fullmatch(text) or _TIME_UNIT.fullmatch(text))


def size_unit_in(title: str) -> str | None:
    """The unit that a line such as 'Flow sizes in MB' or 'unit: KiB' gives, unless that is bytes."""
    found = re.search(r"(?i)(\bin|\bunits?\s*[:=]?|\bsizes?\s*[:=(\[])\s*(\w+)", title[:1000])
    if found and _SIZE_UNIT.fullmatch(found[2]) and not found[2].lower().startswith("b"):
        return found[2]
    return None


def column_headed(cell: str) -> FlowColumn:
    """Takes a heading such as `src`, `Source`, `size (KiB)`, `start_us` or `Bytes`."""
    heading = cell.strip("#\"' \t")[:_LONGEST_HEADING]
    if not heading:
        return FlowColumn(heading, ColumnKind.RECORD if "#" in cell else ColumnKind.UNKNOWN)
    bracketed = _IN_BRACKETS.fullmatch(heading)
    words = _WORD.findall(_CAMEL_HUMP.sub(" ", bracketed[1] if bracketed else heading))
    unit = bracketed[2] if bracketed else ""
    if not unit and words and is_unit(words[-1]):
        unit = words.pop()
        if words and words[-1].lower() == "in":
            words.pop()
    name = " ".join(words).lower()
    if _SIZE_UNIT.fullmatch(unit) and name in ("", "n", "num", "flow", "message", "msg"):
        name = "size"
    kind = next((kind for kind, names in _HEADINGS if re.fullmatch(names, name)), ColumnKind.UNKNOWN)
    return FlowColumn(heading, kind, _SPELT_OUT.get(unit.lower(), unit))


def columns_of(cells: list[str]) -> list[FlowColumn]:
    """The columns of a header, which must have each required column, and no column that is read twice."""
    columns = [column_headed(cell) for cell in cells]
    if not columns[0].heading:
        # This is how pandas writes its index.
        columns[0] = replace(columns[0], kind=ColumnKind.RECORD)
    by_own_name = {column.kind for column in columns if column.heading.lower() == column.kind.value}
    for index, column in enumerate(columns):
        # Beside `src`, a column `source` is something else.
        if (
            column.kind in READ_KINDS
            and column.kind in by_own_name
            and column.heading.lower() != column.kind.value
        ):
            columns[index] = replace(column, kind=ColumnKind.UNKNOWN)
    for kind in READ_KINDS:
        found = [column for column in columns if column.kind is kind]
        if len(found) > 1:
            raise ConfigError(f"{found[1].heading}: duplicate column, beside '{found[0].heading}'; keep one")
        if found:
            _check_unit(found[0])
        elif kind in REQUIRED_KINDS:
            raise ConfigError(_missing(kind, columns))
    return columns


def _check_unit(column: FlowColumn) -> None:
    try:
        if column.unit and column.kind is ColumnKind.SIZE:
            parse_size(f"1 {column.unit}")
        elif column.unit and column.kind is ColumnKind.START:
            parse_time(f"1 {column.unit}")
        elif column.unit.lower() not in ("", "rank"):
            raise ConfigError(f"a rank has no unit and counts from 0; head the column {column.kind.value}")
    except ConfigError as error:
        raise ConfigError(f"{column.heading}: {error}") from None


def _missing(kind: ColumnKind, columns: list[FlowColumn]) -> str:
    for column in columns:
        if column.kind is ColumnKind.UNKNOWN and column.heading:
            return f"{kind.value}: the column is missing; add it, or rename '{column.heading}' if that is it"
    return f"{kind.value}: the column is missing; add it"


def check_skipped(column: FlowColumn, cell: str, *, has_start: bool) -> None:
    """Refuses a value that could change the traffic, in a column that is not read."""
    if not cell or column.kind not in (ColumnKind.TRAFFIC, ColumnKind.UNKNOWN):
        return
    if not column.heading:
        if _is_a_setting(cell):
            raise ConfigError(
                f"'{cell:.40}' is in a column with no heading; {PLAIN_NUMBERS}, or head it note"
            )
        return
    # While there is no start, any column of times or dates could be it by another name.
    could_be_the_start = not has_start and cell[0].isdecimal()
    if column.kind is ColumnKind.TRAFFIC or _is_a_setting(cell) or could_be_the_start:
        raise ConfigError(
            f"{column.heading}: unknown column, whose '{cell:.40}' could change the traffic; "
            + _remedy(column, cell)
        )


def _is_a_setting(cell: str) -> bool:
    """Whether the cell is a quantity, a unit or a truth value, and so no mere remark."""
    is_quantity = re.fullmatch(r"(?i)[-+x]?\.?\d[\d.,]*(e[-+]?\d+)? ?[a-zμµ%/]{0,6}", cell[:60])
    return bool(is_quantity) or is_unit(cell) or cell.lower() in ("yes", "no", "true", "false")


def _remedy(column: FlowColumn, cell: str) -> str:
    if is_unit(cell) or "unit" in column.heading.lower():
        return "write the unit after each number or in the header, as in 4KiB or 'size (KiB)'"
    if difflib.get_close_matches(column.heading.lower(), ["start"], cutoff=0.8):
        return "did you mean 'start'?"
    return f"a row is one flow of src, dst, size and start, so remove it, or head it 'note {column.heading}'"
