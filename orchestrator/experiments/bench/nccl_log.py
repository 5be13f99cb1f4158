"""The output of nccl-tests, of any version that has its table, as the tests that it holds."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.collectives.kinds import parse_collective
from fabriclab.orchestrator.experiments.bench.nccl_rows import (
    Measured,
    RowStart,
    figures_in,
    measured,
    row_start,
)
from fabriclab.orchestrator.files.text import read_text

_MAX_FILE_BYTES = 16 * 2**20
_MAX_LINES = 500_000
_MAX_ROWS = 10_000
_MAX_TESTS = 1000
_LONGEST_LINE = 1000

# mpirun marks each part of a row that is flushed, so its tags and timestamps also stand inside lines.
_MPIRUN_TAG = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun) \w{3} +\d+ [\d:]{8} \d{4})?(\[[\w.@-]+,\d+\])?<std\w+>:|\[\d+\] "
)
# NCCL's debug lines begin `host:pid:tid [device]`, wherever the output happens to stand.
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] ")
_CELL_BEFORE_A_HOST = re.compile(r"-1|n/a|\de[+-]\d\d|\d+|sum|prod|min|max|avg|none|float|half|double")
_RANK = re.compile(r"# ?rank (\d{1,6}) (?:group (\d{1,6}) )?(?:pid (\d+) on (\S+))?")
_NAME = re.compile(r"# ?(?:collective test starting:|fabriclab bench) (\S+)")
_COMMAND = re.compile(r"\b(\w+_perf\w*) --?[a-z]")
_SETTINGS = re.compile(r"# ?nthread (\d{1,6}) ngpus (\d{1,6})")
_HEADINGS = re.compile(r"# ?size count ")
_VERDICT = re.compile(r"# ?out of bounds values ?:")
_REMNANT = re.compile(r"\d+ \d+( [a-z]+)?")
_ABORTED = re.compile(
    r"\btest (nccl |cuda |hip )?(failure \S+:\d|timeout \()"
    # What a launcher or the shell says of a process that crashed.
    r"|exited on signal|exited with (a )?non-zero|segmentation fault|core dumped|srun: error:.* task"
)

_CUT_SHORT = "cut short or damaged"
_WRAPPED = "wrapped onto the next line"


class Skipped(NamedTuple):
    line: int
    size: int | None
    reason: str


class Member(NamedTuple):
    """What a `Rank` line says. With NCCL_TESTS_SPLIT each group runs the collective by itself."""

    line: int
    group: int
    pid: str | None
    host: str | None


@dataclass
class LoggedTest:
    """One run of one program of nccl-tests."""

    # As the log names it, or the command line above it does.
    name: str | None = None
    command: str | None = None
    members: dict[int, Member] = field(default_factory=dict)
    ranks_per_process: int = 1
    # None without a line of headings.
    has_redop_heading: bool | None = None
    rows: list[Measured] = field(default_factory=list)
    unreadable: list[Skipped] = field(default_factory=list)
    has_verdict: bool = False
    is_aborted: bool = False
    # The first reason why its times cannot be used, as `line: what; remedy`.
    problem: str | None = None

    def refuse(self, line: int, problem: str) -> None:
        self.problem = self.problem or f"{line}: {problem}"

    @property
    def ranks(self) -> int | None:
        """None if it lists none. Ranks count from 0, so a line that was lost before the last does no harm."""
        groups = [member.group for member in self.members.values()]
        if len(set(groups)) > 1:
            return groups.count(min(groups))
        return max(self.members) + 1 if self.members else None

    @property
    def ranks_by_host(self) -> list[int]:
        """Of its first group, as far as the Rank lines that it has say."""
        first = min((member.group for member in self.members.values()), default=0)
        hosts = (member.host for member in self.members.values() if member.group == first and member.host)
        return list(Counter(hosts).values())

    @property
    def hosts(self) -> set[str]:
        return {member.host for member in self.members.values() if member.host}


class NcclLog(NamedTuple):
    path: Path
    tests: list[LoggedTest]

    def without_rows(self, test: LoggedTest) -> ConfigError:
        if test.problem:
            return ConfigError(f"{self.path}:{test.problem}")
        problem = "has no whole row of nccl-tests"
        if not test.unreadable:
            return ConfigError(f"{self.path}:1: {problem}; give what all_reduce_perf or its like prints")
        line, _, reason = test.unreadable[0]
        return ConfigError(
            f"{self.path}:{line}: {problem}, and this one is {reason}; give it as it was printed"
        )


def without_suffix(program: str) -> str:
    """`all_reduce` for `all_reduce_perf`, and for builds such as `all_reduce_perf_mpi`."""
    return program.partition("_perf")[0]


def _collective_of(program: str) -> str:
    """Our name for it, or else its own, such as sendrecv."""
    name = without_suffix(program.rpartition("/")[2])
    try:
        return parse_collective(name).name
    except ConfigError:
        return name[:40]


def read_log(path: Path) -> NcclLog:
    text = click.unstyle(read_text(path, _MAX_FILE_BYTES))
    if text.lstrip().startswith("{"):
        raise ConfigError(f"{path}:1: is JSON; give the text that nccl-tests prints")
    if text.count("\n") > _MAX_LINES:
        raise ConfigError(f"{path}: has more than {_MAX_LINES:,} lines; keep only what nccl-tests printed")
    reader = _Reader()
    for number, line in enumerate(text.split("\n"), 1):
        reader.read(number, line[:_LONGEST_LINE].lower())
        if reader.rows_seen > _MAX_ROWS or len(reader.tests) > _MAX_TESTS:
            raise ConfigError(
                f"{path}:{number}: more than {_MAX_ROWS:,} rows or {_MAX_TESTS:,} tests; keep one sweep"
            )
    reader.give_up_on_row()
    log = NcclLog(path, reader.tests)
    if not any(test.rows for test in log.tests):
        raise log.without_rows(max(log.tests, key=lambda test: bool(test.problem or test.unreadable)))
    return log


class _Reader:
    def __init__(self) -> None:
        self.tests = [LoggedTest()]
        self.rows_seen = 0
        self._hosts: set[str] = set()
        # A row whose measurements may follow, after NCCL's debug lines.
        self._interrupted: RowStart | None = None

    def read(self, number: int, written: str) -> None:
        line = " ".join(_MPIRUN_TAG.sub(" ", self._without_debug(written)).split())
        # Columns are parted by blanks, so a comma before a figure's last digits is a decimal mark.
        line = re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", line)
        if not self._read_heading(number, line) and not self._read_ending(number, line):
            self._read_row(number, line)

    def _without_debug(self, line: str) -> str:
        if not (found := _DEBUG.search(line)):
            return line
        before, _, last_word = line[: found.start()].rpartition(" ")
        # No blank parts the last cell from the host's name, which may itself begin with a digit.
        for place in range(len(last_word)):
            if last_word[place:] in self._hosts:
                return f"{before} {last_word[:place]}"
        cell = _CELL_BEFORE_A_HOST.match(last_word)
        return f"{before} {cell[0]}" if cell else before

    def _test_for_heading(self) -> LoggedTest:
        """A heading after the end of a test, or after its rows, begins another."""
        self.give_up_on_row()
        test = self.tests[-1]
        if test.rows or test.unreadable or test.has_verdict or test.is_aborted:
            self.tests.append(LoggedTest())
        return self.tests[-1]

    def _read_heading(self, number: int, line: str) -> bool:
        if found := _RANK.search(line):
            member = Member(line=number, group=int(found[2] or 0), pid=found[3], host=found[4])
            self._add_member(int(found[1]), member)
        elif found := _NAME.search(line):
            name = _collective_of(found[1])
            if self._test_for_heading().name not in (None, name):
                self.tests.append(LoggedTest())
            self.tests[-1].name = name
        elif found := _SETTINGS.search(line):
            self._test_for_heading().ranks_per_process = max(1, int(found[1]) * int(found[2]))
        elif _HEADINGS.search(line):
            test = self._test_for_heading()
            test.has_redop_heading = " redop " in line
            if " cputime " in line:
                problem = "cputime is the time that the CPU took to launch, and not the collective's"
                test.refuse(number, f"{problem}; run the test without -C 1")
        elif (found := _COMMAND.search(line)) and (self.tests[-1].has_verdict or not self.tests[-1].rows):
            self._test_for_heading().command = _collective_of(found[1])
        else:
            return False
        return True

    def _add_member(self, rank: int, member: Member) -> None:
        test = self._test_for_heading()
        first = test.members.setdefault(rank, member)
        if (first.pid, first.host) != (member.pid, member.host):
            test.refuse(
                member.line,
                f"rank {rank} is also on line {first.line}, in another process, so these are separate jobs "
                "and nothing crossed the network between them; build nccl-tests with MPI=1 and run it again",
            )
        if member.host:
            self._hosts.add(member.host)

    def _read_ending(self, number: int, line: str) -> bool:
        test = self.tests[-1]
        if _VERDICT.search(line):
            self.give_up_on_row()
            if test.has_verdict:
                test.refuse(
                    number, "a second verdict, so rows of separate jobs are mixed; give the log of one"
                )
            if "failed" in line:
                test.refuse(number, "the test FAILED its check of the results; give the log of a sound run")
            test.has_verdict = True
        elif _ABORTED.search(line) and not test.has_verdict:
            self.give_up_on_row()
            test.refuse(number, "the test failed here; give the log of a sound run, or only the lines above")
            test.is_aborted = True
        else:
            return False
        return True

    def _read_row(self, number: int, line: str) -> None:
        test = self.tests[-1]
        if start := row_start(number, line):
            self.give_up_on_row()
            self.rows_seen += 1
            # Debug lines come while the collective runs: after the root, and before any measurement.
            if len(start.cells) <= 1:
                self._interrupted = start
            else:
                self._add_row(start)
        elif figures := figures_in(line):
            if start := self._interrupted:
                self._interrupted = None
                self._add_row(start._replace(cells=start.cells + figures))
            elif test.unreadable and test.unreadable[-1].line == number - 1:
                test.unreadable[-1] = test.unreadable[-1]._replace(reason=_WRAPPED)
        elif test.rows and _REMNANT.fullmatch(line):
            self.rows_seen += 1
            test.unreadable.append(Skipped(number, None, _CUT_SHORT))

    def _add_row(self, start: RowStart) -> None:
        test = self.tests[-1]
        row = measured(start)
        if row is None:
            test.unreadable.append(Skipped(start.line, None, _CUT_SHORT))
            return
        test.rows.append(row)
        if row.is_wrong:
            problem = "this row counts wrong elements, so the test failed"
            test.refuse(row.line, f"{problem}; give the log of a sound run")

    def give_up_on_row(self) -> None:
        if self._interrupted:
            self.tests[-1].unreadable.append(Skipped(self._interrupted.line, None, _CUT_SHORT))
        self._interrupted = None
