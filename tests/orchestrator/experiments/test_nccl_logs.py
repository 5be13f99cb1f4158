import itertools
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fabriclab
from fabriclab.orchestrator.experiments.bench.nccl_log import read_log
from fabriclab.orchestrator.experiments.bench.nccl_table import LoggedCase, collective_in, table_of
from tests.orchestrator.experiments.logs import LAYOUTS, NEW, OLD, SIZES, printed, time_of
from tests.support import cli, counted

TIMES = {size: time_of(size) for size in SIZES}
FOUR = printed("allreduce", 4)


@pytest.fixture
def table(tmp_path):
    def read(text, collective=None, ranks=None):
        (tmp_path / "log").write_text(text)
        log = read_log(tmp_path / "log")
        return table_of(log, collective or collective_in(log, ranks or 8), ranks, usual_ranks=8)

    return read


def summary(table):
    times, skipped = table.usable(0, 2**40)
    return table.ranks, {case.size: time for case, time in times.items()}, [each.reason for each in skipped]


def without_rank(text, rank):
    return re.sub(rf"#  Rank {rank:2} .*\n", "", text)


def test_logs_of_old_and_new_versions_are_read(table):
    times, skipped = table(OLD).usable(0, 2**28)
    assert times == {LoggedCase(4096, "fp32", "sum", None): 32, LoggedCase(262_144, "fp32", "sum", None): 40}
    reasons = [(6, "empty"), (9, "a repeat"), (10, "above 256 MiB"), (11, "cut short or damaged")]
    assert [(each.line, each.reason) for each in skipped] == reasons
    times, (skipped,) = table(NEW).usable(0, 2**28)
    assert (times, skipped.reason) == ({LoggedCase(4096, "fp16", None, 1): 32}, "of the type f4e2m1")


@pytest.mark.parametrize(
    "prefix",
    [
        "2024-01-09T10:00:00.123456789Z ",
        "[2024-01-09 10:00:00] ",
        "Jan 9 10 node slurmd[7]: ",
        "Tue Jan  9 10:00:00 2024<stdout>:",
        "nccl-1  | ",
        "[pod/a/b] ",
        "> ",
        " 0: ",
        "    12\t",
        "#12 3.456 ",
        "\x1b[36mnccl-1  |\x1b[0m ",
        "\x1b[32m",
    ],
)
@pytest.mark.parametrize("inside", ["", "node:7:7 [0] NCCL INFO AllReduce: 4096 Bytes -> Algo 1 proto 0\n"])
def test_a_log_is_read_behind_any_prefix(table, prefix, inside):
    text = textwrap.indent(printed("allreduce", 4, inside=inside), prefix)
    assert summary(table(text)) == (4, TIMES, [])


@pytest.mark.parametrize("host", ["node", "3f2a9c", "10-0-0-1"])
@pytest.mark.parametrize(
    "inside",
    [
        "{host}:7:9 [0] NCCL INFO Channel 00/04 : 0 1 2 3\n{host}:8:9 [1] NCCL INFO 20.20 0.20 0.20 0\n",
        "\n{host}:7:9 [0] misc/socket.cc:49 NCCL WARN retrying\n",
        "[1,0]<stdout>:",
        "Tue Jan  9 10:00:00 2024[1,0]<stdout>:",
        "[0] ",
    ],
)
def test_what_is_printed_inside_a_row_is_passed_over(table, host, inside):
    found = table(printed("reduce", 4, host=host, inside=inside.format(host=host)))
    assert summary(found) == (4, TIMES, []) and {row.root for row in found.rows} == {1}


def test_a_row_that_never_got_its_times_takes_no_others(table):
    text = re.sub(r"(?m)^( +4096 .* -1).*", r"\1node:7:7 [0] NCCL INFO waiting", FOUR)
    assert summary(table(text)) == (4, {size: TIMES[size] for size in SIZES[1:]}, ["cut short or damaged"])


@pytest.mark.parametrize(
    "text",
    [
        FOUR.replace("allreduce_perf", "all_reduce_perf_mpi"),
        re.sub(r"(\d)\.(\d)", r"\1,\2", FOUR),
        without_rank(FOUR, 0),
        without_rank(FOUR, 2),
        re.sub(r"(?<=\.\d\d       0)", "  1.00  2.00  3.00  4.00", FOUR),
    ],
    ids=["mpi", "decimal commas", "first rank lost", "third rank lost", "statistics of iterations"],
)
def test_other_forms_of_a_log_give_the_same(table, text):
    assert summary(table(text)) == (4, TIMES, [])


def test_a_time_of_two_digits_is_taken_from_the_bandwidth(table):
    text = f"{2**34} {2**32} float sum -1 1.2e+07 1.38 1.38 0 1.2e+07 1.38 1.38 0"
    assert summary(table(text, "allreduce", 2))[1] == {2**34: pytest.approx(2**34 / 1380)}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_log_is_taken_only_for_its_own_collective(table, ranks, named):
    for program, asked in itertools.product(LAYOUTS, LAYOUTS.keys() - {"sendrecv"}):
        text = printed(program, ranks, named=named)
        if asked == program:
            assert summary(table(text, asked)) == (ranks, TIMES, [])
        else:
            with pytest.raises(fabriclab.ConfigError, match=f"is a log of .*{program}.*, not of {asked};"):
                table(text, asked)


def test_the_command_above_an_old_log_tells_what_its_columns_cannot(table):
    with pytest.raises(fabriclab.ConfigError, match="is a log of gather, not of scatter"):
        table("+ ./build/gather_perf -b 4K -e 4M\n" + printed("gather", 4, named=False), "scatter")


@pytest.mark.parametrize("named", [True, False])
def test_of_several_tests_the_one_that_was_asked_for_is_read(table, named):
    failed = printed("broadcast", 4, named=named).replace("0 OK", "9 FAILED")
    text = printed("sendrecv", 2, [8192], named=named) + printed("allgather", 8, [1024], named=named) + failed
    text += printed("allreduce", 4, SIZES[:1], named=named)
    text += printed("allreduce", 4, SIZES[1:], named=named, first_pid=200)
    assert summary(table(text)) == (4, TIMES, ["of another test"] * 5)
    assert summary(table(text, "allgather"))[:2] == (8, {1024: time_of(1024)})
    assert summary(table(text + printed("allreduce", 2, [64]), ranks=2))[:2] == (2, {64: time_of(64)})


def test_ranks_that_are_split_into_groups_count_by_the_group(table):
    others = "".join(f"#  Rank {n} Group 1 Pid {n} on other device 0\n" for n in range(4, 8))
    assert summary(table(FOUR.replace("#  size", others + "#  size"))) == (4, TIMES, [])


def mixed(first, second):
    return "".join(itertools.chain(*zip(first.splitlines(True), second.splitlines(True), strict=True)))


def rows_of(text):
    return re.sub(r"#.*\n", "", text)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (mixed(FOUR, printed("allreduce", 4, host="other")), r":6: rank 0 is also on line 5.*separate jobs"),
        (mixed(FOUR, printed("allreduce", 4, first_pid=200)), "separate jobs"),
        (FOUR + printed("allreduce", 4, host="other"), "other hosts, so these are separate jobs"),
        (FOUR + "# Out of bounds values : 0 OK\n", "separate jobs"),
        (FOUR + printed("allreduce", 2), "on 2 and 4 ranks; pick one with --ranks"),
        (printed("reduce", 4) + printed("gather", 4), r"\(gather or reduce\); name it with --collective"),
        (FOUR + rows_of(printed("reduce", 4, [8192])), ":13: this row is not of the same test"),
        (without_rank(printed("allreduce", 16), 15), "on 15 ranks, but fit 16, so a Rank line is lost"),
        (without_rank(printed("allgather", 64, named=False), 63), "but fit 64, so a Rank line is lost"),
        (without_rank(printed("reduce", 8), 7).replace("nGpus 1", "nGpus 4"), ":9: a Rank line is lost"),
        (re.sub(r"#  Rank.*", "", FOUR), "on 8 ranks, but fit 4; give the test's number with --ranks"),
        (FOUR.replace("0 OK", "6 FAILED"), ":11: the test FAILED"),
        (FOUR.replace("       0\n", "      12\n", 1), ":8: this row counts wrong elements"),
        (FOUR.replace("       0 ", "   3e+06 ", 1), ":8: this row counts wrong elements"),
        (FOUR.partition("# Out")[0] + "node: Test NCCL failure common.cu:9 'x'\n", ":11: the test failed"),
        (
            FOUR.partition("# Out")[0] + "mpirun noticed that rank 1 exited on signal 11\n",
            ":11: the test failed",
        ),
        (FOUR.replace(" time", " cputime"), ":7: cputime .* without -C 1"),
        ("\n".join(textwrap.fill(line, 80) for line in FOUR.split("\n")), "wrapped onto the next line"),
        (printed("sendrecv", 2, named=False), "is a log of sendrecv"),
    ],
)
def test_a_log_that_would_mislead_is_refused_with_its_cause(table, text, told):
    with pytest.raises(fabriclab.ConfigError, match=told):
        table(text)


def test_our_own_table_is_read_back_without_its_percentiles(table):
    shown = cli("bench", "alltoall", "plain", "-g2", "-b1K", "-e2K", "-f2", "-n1").stdout
    times = {int(cells[0]): float(cells[5]) for cells in map(str.split, rows_of(shown).splitlines())}
    assert summary(table(shown, ranks=2)) == (2, times, []) and len(times) == 2


@counted(100, 20_000)
def test_the_reader_survives_damage(table, tmp_path, count):
    @settings(max_examples=count)
    @given(
        st.sampled_from([OLD, NEW, printed("gather", 2, inside="node:7:7 [0] NCCL INFO x\n")]),
        st.integers(0, len(OLD)),
        st.integers(0, 40),
        st.text("0123456789 .,e-+n#\n²٣", max_size=6),
    )
    def survives(text, at, length, insertion):
        try:
            times = summary(table(text[:at] + insertion + text[at + length :]))[1]
        except fabriclab.ConfigError as error:
            assert str(error).startswith(str(tmp_path / "log"))
        else:
            assert all(0 < time < 1e12 for time in times.values())

    survives()
