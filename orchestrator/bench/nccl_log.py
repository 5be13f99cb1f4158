"""The output of nccl-tests, of any version that has its table."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fabriclab.core.arithmetic import OPS
from fabriclab.core.dtypes import item_size, parse_dtype
from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.nodes.collectives.choice import REDUCING, ROOTED, parse_collective
from fabriclab.orchestrator.bench.rows import bus_factor
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.run.request import option

_MAX_FILE_BYTES, _MAX_ROWS = 16 * 2**20, 10_000
# What srun and pdsh put in front of a line, and mpirun in front of each part of one.
_TAGS = re.compile(r"^\s*[\w.-]+: (?=[ #\d])|\[[\w.@-]+,\d+\]<std\w+>:|\[\d+\] ")
_RANK = re.compile(r"# ?rank (\d+) (?:group (\d+) )?")
# Size, count and type, a redop if there is one, and the rest.
_ROW = re.compile(r"(\d{1,16}) \d+ ([a-z]\w*)(?: ([a-z]\w*))? (.*)")
# Bandwidths are printed with two decimals, so only those above this tell their ratio.
_TELLING_GBPS = 1
# The last column is a count of wrong elements, or in old versions the largest difference.
_WRONG = 0.5


class Case(NamedTuple):
    size: int
    dtype: str
    op: str | None
    root: int | None


class Measured(NamedTuple):
    line: int
    size: int
    dtype: str
    op: str | None
    # -1 where the log says that there is none.
    root: int | None
    time_us: float
    algbw: float
    busbw: float
    is_wrong: bool


class Skipped(NamedTuple):
    line: int
    size: int | None
    reason: str


@dataclass
class Log:
    path: Path
    rows: list[Measured]
    unreadable: list[Skipped]
    # Each is None if the log does not say.
    ranks: int | None
    collective: str | None

    def _bus_ratio(self) -> float | None:
        best = max(self.rows, key=lambda row: row.algbw)
        return best.busbw / best.algbw if best.algbw >= _TELLING_GBPS else None

    def _fits(self, collective: str, ranks: int) -> bool:
        ratio, reduces = self._bus_ratio(), any(row.op for row in self.rows)
        is_like = ratio is None or math.isclose(ratio, bus_factor(collective, ranks), abs_tol=0.02)
        lacks_root = collective in ROOTED and any(row.root == -1 for row in self.rows)
        return is_like and reduces == (collective in REDUCING) and not lacks_root

    def collective_on(self, ranks: int) -> str:
        """For a user who has not named it."""
        fitting = [each for each in REDUCING if self._fits(each, ranks)]
        if self.collective or len(fitting) == 1:
            return self.collective or fitting[0]
        raise ConfigError(f"{self.path}: does not say which collective it timed; name it with --collective")

    def require(self, collective: str, ranks: int) -> None:
        if self.collective not in (None, collective):
            raise ConfigError(f"{self.path}: is a log of {self.collective}, not of {collective}; name that")
        if not self._fits(collective, ranks):
            raise ConfigError(
                f"{self.path}: its columns are not those of {collective} on {ranks} ranks; "
                "check the collective's name and the number of ranks"
            )

    def usable(self, first: int, last: int) -> tuple[dict[Case, float], list[Skipped]]:
        """The out-of-place time of each case with a size in this range, and the other rows."""
        times, skipped = dict[Case, float](), list(self.unreadable)
        for row in self.rows:
            case, reason = _case_of(row, first, last)
            if case and case not in times:
                times[case] = row.time_us
            else:
                skipped.append(Skipped(row.line, row.size, reason or "a repeat"))
        if not times:
            line, _, reason = skipped[-1]
            mend = (
                "check -b and -e" if reason.startswith(("above", "below")) else "give a log of float and sum"
            )
            raise ConfigError(f"{self.path}:{line}: no row can be used; this is {reason}; {mend}")
        return times, sorted(skipped, key=lambda each: each.line)


def _case_of(row: Measured, first: int, last: int) -> tuple[Case | None, str]:
    try:
        dtype = parse_dtype(row.dtype)
    except ConfigError:
        return None, f"of the type {row.dtype:.20}"
    reasons = {
        "empty": not row.size,
        f"below {format_size(first)}": row.size < first,
        f"above {format_size(last)}": row.size > last,
        "not whole elements": row.size % item_size(dtype),
        "wrong in the log": row.is_wrong,
        f"of the op {row.op!s:.20}": row.op not in (None, *OPS),
    }
    reason = next((text for text, holds in reasons.items() if holds), "")
    return None if reason else Case(row.size, dtype, row.op, None if row.root == -1 else row.root), reason


def read_log(path: Path) -> Log:
    text = read_text(path, _MAX_FILE_BYTES)
    if text.lstrip().startswith("{"):
        raise ConfigError(f"{path}:1: is JSON; give the text that nccl-tests prints")
    log, ranks = Log(path, [], [], None, None), set[str]()
    for number, written in enumerate(text.split("\n"), 1):
        line = " ".join(_TAGS.sub(" ", written[:1000]).lower().split())
        if log.rows and re.match(r"# ?(rank \d|collective test starting|nthread|size count)", line):
            raise ConfigError(f"{path}:{number}: a second test starts here; keep one to a file")
        if found := _RANK.match(line):
            # Where the ranks are split into groups, each group runs the collective by itself.
            ranks.update([found[1]] * (found[2] in (None, "0")))
        elif found := re.match(r"# ?collective test starting: (\w+)", line):
            with option(f"{path}:{number}"):
                log.collective = parse_collective(found[1])
        elif re.match(r"\d+ \d+( |$)", line):
            if row := _row(number, line):
                log.rows.append(row)
            else:
                log.unreadable.append(Skipped(number, None, "cut short or damaged"))
        if len(log.rows) + len(log.unreadable) > _MAX_ROWS:
            raise ConfigError(f"{path}:{number}: more than {_MAX_ROWS:,} rows; keep one sweep")
    if not log.rows:
        place = log.unreadable[0].line if log.unreadable else 1
        raise ConfigError(
            f"{path}:{place}: has no whole row of nccl-tests; give what all_reduce_perf or its like prints"
        )
    log.ranks = len(ranks) or None
    return log


def _row(number: int, line: str) -> Measured | None:
    """A root may come before the time. Only one reading makes the size, time and bandwidth agree."""
    if not (found := _ROW.match(line)):
        return None
    size, dtype, op, cells = int(found[1]), found[2], found[3], found[4].split()
    for has_root in (True, False) if re.fullmatch(r"-1|\d{1,6}", cells[0], re.ASCII) else (False,):
        with contextlib.suppress(ValueError):
            *figures, wrong = cells[has_root : has_root + 4]
            time, algbw, busbw = map(float, figures)
            if (
                1e-3 < time < 1e12
                and 0 <= busbw < 1e9
                and math.isclose(size / time / 1000, algbw, rel_tol=0.03, abs_tol=0.011)
            ):
                root = int(cells[0]) if has_root else None
                is_wrong = wrong != "n/a" and float(wrong) >= _WRONG
                return Measured(
                    number, size, dtype, None if op == "none" else op, root, time, algbw, busbw, is_wrong
                )
    return None
