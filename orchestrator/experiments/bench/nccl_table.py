"""The rows of a log that time one collective on one set of ranks.

Only new versions of nccl-tests name the collective. For the others it is told from the columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.numerics.arithmetic import OPS
from fabriclab.numerics.dtypes import item_size, parse_dtype
from fabriclab.orchestrator.experiments.bench.nccl_log import LoggedTest, NcclLog, Skipped
from fabriclab.orchestrator.experiments.bench.nccl_rows import Measured
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

T = TypeVar("T")

_FOR_SPEED = "left out for speed; bench --against runs every row"
_SENDRECV = "sendrecv"
# The programs of nccl-tests that are also collectives of ours.
_RUN_HERE = (
    "allreduce",
    "reduce",
    "broadcast",
    "gather",
    "scatter",
    "allgather",
    "reduce_scatter",
    "alltoall",
)
_NEVER_IN_PLACE = ("alltoall", _SENDRECV)


class LoggedCase(NamedTuple):
    size: int
    dtype: str
    op: str | None
    root: int | None


@dataclass
class Table:
    path: Path
    collective: str
    ranks: int
    # Empty if the log names no hosts.
    ranks_by_host: list[int]
    rows: list[Measured]
    # The rows that could not be read, and those of the file's other tests.
    skipped: list[Skipped]

    def usable(
        self, first: int, last: int, most: int | None = None
    ) -> tuple[dict[LoggedCase, float], list[Skipped]]:
        """The out-of-place time of each case with a size in this range, and the other rows.

        Of more than `most` cases, so many are kept at even distances.
        """
        kept: dict[LoggedCase, Measured] = {}
        skipped = list(self.skipped)
        chunks = self.ranks if COLLECTIVES[self.collective].is_chunked else 1
        for row in self.rows:
            if reason := _reason_to_skip(row, chunks, first, last):
                skipped.append(Skipped(row.line, row.size, reason))
            elif (case := LoggedCase(row.size, parse_dtype(row.dtype), row.op, row.root)) in kept:
                skipped.append(Skipped(row.line, row.size, "a repeat"))
            else:
                kept[case] = row
        if not kept:
            line, _, reason = skipped[-1]
            is_out_of_range = reason.startswith(("above", "below"))
            mend = "check -b and -e" if is_out_of_range else "give a log of float and sum"
            raise ConfigError(f"{self.path}:{line}: no row can be used; this is {reason}; {mend}")
        chosen = evenly_spaced(list(kept), most or len(kept))
        times = {case: kept.pop(case).time_us for case in chosen}
        skipped += [Skipped(row.line, row.size, _FOR_SPEED) for row in kept.values()]
        return times, sorted(skipped, key=lambda each: each.line)


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """The first and the last are among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(number * (len(items) - 1) / (most - 1))] for number in range(most)]


def _item_size(row: Measured) -> int | None:
    try:
        return item_size(parse_dtype(row.dtype))
    except ConfigError:
        return None


def _reason_to_skip(row: Measured, chunks: int, first: int, last: int) -> str | None:
    if (item := _item_size(row)) is None:
        return f"of the type {row.dtype:.20}"
    reasons = {
        "empty": row.size < item * chunks,
        f"below {format_size(first)}": row.size < first,
        f"above {format_size(last)}": row.size > last,
        "not whole elements": row.size % item,
        f"of the op {row.op!s:.20}": row.op not in (None, *OPS),
    }
    return next((text for text, holds in reasons.items() if holds), None)


def _has_figures_of(row: Measured, program: str, ranks: int) -> bool:
    """Whether busbw and the count are what that program prints on that many ranks."""
    collective = COLLECTIVES.get(program)
    is_chunked = collective is not None and collective.is_chunked
    counted = row.elements * (_item_size(row) or 0)
    if 0 < counted < row.size and (not is_chunked or counted * ranks != row.size):
        return False
    factor = collective.bus_factor(ranks) if collective else 1
    rounding = row.busbw.rounding + factor * row.algbw.rounding
    return abs(row.busbw.value - factor * row.algbw.value) <= rounding + 1e-9


def _has_columns_of(test: LoggedTest, row: Measured, program: str) -> bool:
    collective = COLLECTIVES.get(program)
    is_rooted = collective is not None and collective.is_rooted
    if (row.root is not None) != is_rooted:
        return False
    checked_in_place = {each.is_checked_in_place for each in test.rows} - {None}
    if checked_in_place and checked_in_place != {program not in _NEVER_IN_PLACE}:
        return False
    if collective is None:
        # sendrecv reduces nothing, but some versions print `sum` for it.
        return row.op in (None, "sum")
    if row.redop is None and test.has_redop_heading is not None and program in ("allgather", "alltoall"):
        # While each program had its own headings, only alltoall had one over the empty cell.
        return test.has_redop_heading == (program == "alltoall")
    return (row.op is not None) == collective.reduces


def _telling_row(test: LoggedTest) -> Measured:
    """Bandwidths have two decimals, so the fastest row tells their ratio best."""
    return max(test.rows, key=lambda row: (row.algbw.value, row.size))


def _programs_like(test: LoggedTest, ranks: int) -> list[str]:
    """The programs that could have printed it."""
    if test.name:
        return [test.name]
    row = _telling_row(test)
    like = [each for each in (*_RUN_HERE, _SENDRECV) if _has_columns_of(test, row, each)]
    # Where the figures fit none, the number of ranks is wrong, which is refused by itself.
    like = [each for each in like if _has_figures_of(row, each, test.ranks or ranks)] or like
    return [test.command] if test.command in like else like


def collective_in(log: NcclLog, ranks: int) -> str:
    """For a user who has not named it. Of several tests, allreduce is the one that tells most."""
    found = [_programs_like(test, ranks) for test in log.tests if test.rows]
    if ["allreduce"] in found:
        return "allreduce"
    names = sorted({name for programs in found for name in programs})
    if names and set(names).isdisjoint(_RUN_HERE):
        raise ConfigError(f"{log.path}: is a log of {names[0]}, which is not run here; give one of allreduce")
    if len(names) != 1:
        choices = f" ({' or '.join(names)})" if names else ""
        raise ConfigError(f"{log.path}: does not tell one collective{choices}; name it with --collective")
    return names[0]


def table_of(log: NcclLog, collective: str, wanted_ranks: int | None, usual_ranks: int) -> Table:
    """The rows of every test of `collective` in the log. `usual_ranks` is for a log that lists none."""
    tests = _tests_of(log, collective, wanted_ranks or usual_ranks)
    listed = sorted({test.ranks for test in tests if test.ranks})
    counts = " and ".join(map(str, listed))
    if wanted_ranks and listed and wanted_ranks not in listed:
        raise ConfigError(f"--ranks: {log.path} is of {counts} ranks; leave the flag out")
    if not wanted_ranks and len(listed) > 1:
        raise ConfigError(f"{log.path}: has tests of {collective} on {counts} ranks; pick one with --ranks")
    ranks = wanted_ranks or (listed[0] if listed else usual_ranks)
    tests = [test for test in tests if test.ranks in (None, ranks)]
    for test in tests:
        _require_sound(log, test, collective, ranks)
    _require_one_set_of_hosts(log, tests)
    ranks_by_host = max((test.ranks_by_host for test in tests), key=sum)
    table = Table(log.path, collective, ranks, ranks_by_host, rows=[], skipped=[])
    for test in log.tests:
        if any(test is each for each in tests):
            table.rows += test.rows
            table.skipped += test.unreadable
        else:
            table.skipped += [Skipped(row.line, None, "of another test") for row in test.rows]
    return table


def _tests_of(log: NcclLog, collective: str, ranks: int) -> list[LoggedTest]:
    with_rows = [test for test in log.tests if test.rows]
    if tests := [test for test in with_rows if collective in _programs_like(test, ranks)]:
        return tests
    for test in log.tests:
        if test.name == collective:
            raise log.without_rows(test)
    others = sorted({" or ".join(_programs_like(test, ranks)) or "another program" for test in with_rows})
    raise ConfigError(
        f"{log.path}: is a log of {', and of '.join(others):.200}, not of {collective}; "
        "name the collective that it timed, or give another log"
    )


def _require_sound(log: NcclLog, test: LoggedTest, collective: str, ranks: int) -> None:
    if test.problem:
        raise ConfigError(f"{log.path}:{test.problem}")
    row = _telling_row(test)
    listed = max(test.members, default=-1) + 1
    is_split = len({member.group for member in test.members.values()}) > 1
    if listed % test.ranks_per_process or (is_split and len(test.members) < listed):
        line = test.members[listed - 1].line
        raise ConfigError(f"{log.path}:{line}: a Rank line is lost from this list; give the whole log")
    if not _has_figures_of(row, collective, ranks):
        problem = f"its columns are not those of {collective} on {ranks} ranks"
        raise ConfigError(f"{log.path}:{row.line}: {problem}{_why_other_ranks(test, collective, ranks)}")
    for other in test.rows:
        has_like_cells = (other.op is None, other.root is None) == (row.op is None, row.root is None)
        if not has_like_cells or not _has_figures_of(other, collective, ranks):
            problem = f"this row is not of the same test as line {row.line}"
            raise ConfigError(f"{log.path}:{other.line}: {problem}; give the log with its headings")


def _why_other_ranks(test: LoggedTest, collective: str, ranks: int) -> str:
    row = _telling_row(test)
    fitting = next((n for n in range(2, MAX_XPUS + 1) if _has_figures_of(row, collective, n)), None)
    if fitting and not test.members:
        return f", but fit {fitting}; give the test's number with --ranks"
    if fitting and fitting > ranks:
        return f", but fit {fitting}, so a Rank line is lost; give the whole log"
    return "; check the collective's name and the Rank lines"


def _require_one_set_of_hosts(log: NcclLog, tests: list[LoggedTest]) -> None:
    placed = [test for test in tests if test.hosts]
    for test in placed[1:]:
        if test.hosts != placed[0].hosts:
            line = min(member.line for member in test.members.values())
            raise ConfigError(
                f"{log.path}:{line}: the same test runs again on other hosts, so these are separate jobs; "
                "keep one. If they were meant to be one, build nccl-tests with MPI=1"
            )
