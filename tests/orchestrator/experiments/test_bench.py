"""`fabriclab bench`, read as a script for nccl-tests or perftest would read it."""

import json
import re
import signal
import sys
from typing import NamedTuple

import pytest

from fabriclab.cli.main import main
from fabriclab.numerics.dtypes import REDUCIBLE
from fabriclab.orchestrator.run.launch import Run
from fabriclab.reporting.sweep_pages import bench_page
from tests.support import cli, cli_json, write

LINE_RATE_GBPS = 50
PAIR_OPERATIONS = ("put", "get", "load", "atomic", "send", "push")
# On 5 ranks, from doc/PERFORMANCE.md of nccl-tests: busbw / algbw, and the pieces that `count` is one of.
NCCL_TESTS = {
    "all_reduce": (2 * 4 / 5, 1),
    "reduce_scatter": (4 / 5, 5),
    "all_gather": (4 / 5, 5),
    "alltoall": (4 / 5, 5),
    "gather": (4 / 5, 5),
    "scatter": (4 / 5, 5),
    "broadcast": (1, 1),
    "reduce": (1, 1),
}


class Output(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out)["rows"]

    @property
    def table(self):
        return [line.split() for line in self.out.splitlines() if not line.startswith("#")]


@pytest.fixture
def bench(capfd, monkeypatch):
    """The command in this process, which saves starting Python each time."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def call(line, *more):
        name, *flags = line.split()
        monkeypatch.setattr(sys, "argv", ["fabriclab", "bench", name, "plain", *flags, *map(str, more)])
        try:
            main()
        except SystemExit as end:
            return Output(end.code, *capfd.readouterr())
        return Output(0, *capfd.readouterr())

    return call


@pytest.mark.parametrize("name", NCCL_TESTS)
def test_bandwidths_follow_the_formulas_of_nccl_tests(bench, name):
    factor, pieces = NCCL_TESTS[name]
    (row,) = bench(f"{name} -g 5 -b 20008 -e 20008 -n 2 --json").rows
    size = 20008 if pieces == 1 else 20000
    assert (row["size"], row["count"], row["wrong"]) == (size, size // 4 // pieces, 0)
    assert row["algbw_GBps"] == pytest.approx(size / row["time_us"] / 1000)
    assert row["busbw_GBps"] == pytest.approx(row["algbw_GBps"] * factor)


@pytest.mark.parametrize("algo", ["switch", "direct"])
@pytest.mark.parametrize(("name", "size"), [("barrier", 0), ("dispatch", 8192), ("combine", 8192)])
def test_the_collectives_that_nccl_tests_lacks(bench, name, size, algo):
    (row,) = bench(f"{name} -g 3 -b 9000 -e 9000 -n 2 -d bf16 --algo {algo} --json").rows
    assert (row["size"], row["algo"], row["wrong"]) == (size, algo, 0)
    assert row["busbw_GBps"] == row["algbw_GBps"] and row["time_us"] > 0


def test_the_table_has_the_columns_of_nccl_tests_and_the_figures_of_the_json(bench):
    flags = "reduce -g 3 -b 1K -e 16K -f 4 -n 3 -d half -o max -r 2"
    shown, rows = bench(flags), bench(flags, "--json").rows
    assert (shown.status, shown.err) == (0, "")
    for cells, row in zip(shown.table, rows, strict=True):
        figures = [f"{row[key]:.2f}" for key in ("time_us", "algbw_GBps", "busbw_GBps")]
        assert cells == [str(row["size"]), str(row["size"] // 2), "half", "max", "2", *[*figures, "0"] * 2]
        percentiles = [f"{row[key]:.2f}" for key in ("p50_us", "p95_us", "p99_us")]
        assert ["#", *cells[:5], *percentiles, "switch"] in map(str.split, shown.out.splitlines())
    lines = shown.out.splitlines()
    (banner,) = [number for number, line in enumerate(lines) if "out-of-place" in line]
    measured = ["time", "algbw", "busbw", "#wrong"]
    assert lines[banner + 1].split() == ["#", "size", "count", "type", "redop", "root", *measured, *measured]
    assert "the in-place columns repeat" in shown.out and "# Out of bounds values : 0 OK" in lines
    average = float(re.search(r"# Avg bus bandwidth +: (\S+)", shown.out)[1])
    assert average == pytest.approx(sum(row["busbw_GBps"] for row in rows) / 3, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 600 -f 4", [8, 32, 128, 512]),
        ("-b 1K -e 3K -i 1K", [1024, 2048, 3072]),
        ("-b 8 -e 1100K", [8, 8 + 2**20]),
        ("-b 8 -e 32 -i 4 -f 2", [8, 16, 32]),
        ("-e 32", [8, 16, 32]),
        ("-b 512K", [2**19, 2**20]),
        ("-b 0 -e 4 -f 2", [0, 0, 0, 4]),
    ],
)
def test_sizes(bench, flags, sizes):
    assert [row["size"] for row in bench(f"allreduce -g 2 -n 1 -w 0 --json {flags}").rows] == sizes


@pytest.mark.parametrize("name", [name for name, (_, pieces) in NCCL_TESTS.items() if pieces > 1])
def test_each_ranks_piece_is_a_multiple_of_16_bytes_as_in_nccl_tests(bench, name):
    rows = bench(f"{name}_perf_mpi -g 6 -b 64 -e 1K -f 4 -n 1 -w 0 --json").rows
    assert [(row["size"], row["count"]) for row in rows] == [(0, 0), (192, 8), (960, 40)]


def test_a_pasted_command_with_the_defaults_of_nccl_tests_runs(bench):
    line = "all_gather_perf -g 2 -b 64 -e 64 -n 1 --json"
    pasted = bench(f"{line} -t 1 -m 1 -a 1 -G 0 -z 0 -p 0 -o sum -r 0 --run_cycles 1")
    assert pasted.status == 0 and pasted.rows == bench(line).rows


def test_ctrl_c_keeps_the_finished_rows(bench, monkeypatch, tmp_path):
    def interrupt_the_third(run, *arguments, execute=Run.execute):
        if run.job_set.lone_program.size == 32:
            raise KeyboardInterrupt
        return execute(run, *arguments)

    monkeypatch.setattr(Run, "execute", interrupt_the_third)
    assert bench("allreduce -g 2 -e 64 -n 1 --out", tmp_path / "kept").status == 130
    kept = json.loads((tmp_path / "kept/bench.json").read_text())
    assert (kept["ok"], kept["cut_short"], [row["size"] for row in kept["rows"]]) == (False, True, [8, 16])
    assert "<title>cut short: allreduce" in bench_page(tmp_path / "kept")


@pytest.mark.slow
def test_all_means_every_type_op_or_root(bench):
    rows = bench("reduce -g 2 -e 8 -n 1 -w 0 -d all -o ALL -r all --json").rows
    assert (
        len({(row["dtype"], row["op"], row["root"]) for row in rows}) == len(rows) == len(REDUCIBLE) * 5 * 2
    )
    assert {row["wrong"] for row in rows} == {0}


@pytest.mark.parametrize(("dtype", "count"), [("uint32", 16), ("f8e4m3", 64), ("f8e5m2", 64)])
def test_types_keep_the_names_of_nccl_tests(bench, dtype, count):
    (cells,) = bench(f"allgather -g 3 -b 192 -e 192 -n 1 -d {dtype}").table
    assert (cells[1], cells[2], cells[8]) == (str(count), dtype, "0")


def test_a_row_is_the_time_that_run_gives(bench, fabric):
    (row,) = bench("allreduce -b 64K -e 64K -n 3 --ranks 3 --algo ring --json").rows
    result = fabric.run("plain", size="64KiB", ranks=3, algo="ring")
    assert row["time_us"] == pytest.approx(result.time_us, rel=0.01)


@pytest.mark.parametrize("algo", ["tree", "direct"])
@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_ranks_that_run_ahead_do_no_timed_work_in_the_warm_up(bench, name, algo):
    (row,) = bench(f"{name} -g 4 -b 1M -e 1M -n 1 --algo {algo} --json").rows
    assert row["busbw_GBps"] < LINE_RATE_GBPS


def test_a_fault_shows_in_the_tail_unless_the_warm_up_takes_it(bench):
    flags = "allreduce -g 2 -e 16 -n 10 --fault flap=nic0-sw0,duration=8us --json"
    for row in bench(flags, "-w", 0).rows:
        assert row["p50_us"] < 2 < row["time_us"] < 8 < row["p95_us"] == row["p99_us"]
    assert all(row["p99_us"] < 2 for row in bench(flags, "-w", 2).rows)


def test_a_fault_that_never_fires_is_a_warning(bench):
    shown = bench("allreduce -g 2 -e 16 -n 1 --fault down=nic0-sw0,at=1s")
    assert shown.status == 0 and shown.err.count("warning") == 1


@pytest.mark.parametrize("name", ["allreduce", "put"])
def test_a_job_that_fails_ends_the_sweep(bench, name):
    shown = bench(f"{name} -g 2 --fault down=nic0-sw0")
    assert shown.status == 1 and "FAILED" in shown.out and "PeerUnreachable" in shown.err


@pytest.mark.slow
def test_the_seed_decides_and_the_placement_does_not(bench):
    flags = "-g 3 -b 32K -e 32K -n 5 --set links.loss=5% --seed"
    rows = bench(f"allreduce --json {flags} 1").rows
    assert cli_json("bench", "allreduce", "plain", *flags.split(), 1, "--workers=2")["rows"] == rows
    assert bench(f"allreduce --json {flags} 2").rows != rows


def test_wrong_elements_of_an_algorithm_are_counted(bench, tmp_path):
    source = """
        async def allreduce(group, x, op, state):
            y = await group.allreduce(x, op)
            y[: group.params["spoilt"]] += 1
            return y
        """
    line, path = "allreduce -g 2 -b 64 -e 64 -n 4 -w 1 --algo", write(tmp_path, "mine.py", source)
    assert bench(line, path, "--param", "spoilt=0").status == 0
    shown = bench(line, path, "--param", "spoilt=3")
    assert (shown.status, shown.table[0][8]) == (1, str(3 * 2 * 5)) and "30 FAILED" in shown.out
    assert json.loads(bench(line, path, "--param", "spoilt=3", "--json").out)["ok"] is False
    unchecked = bench(line, path, "--param", "spoilt=3", "-c", 0)
    assert (unchecked.status, unchecked.table[0][8]) == (0, "N/A")


def test_what_an_algorithm_prints_stays_out_of_the_table(tmp_path):
    source = """
        async def barrier(group, state):
            print("chatter")
            await group.barrier()
        """
    done = cli("bench", "barrier", "plain", "-n", 1, "--algo", write(tmp_path, "mine.py", source))
    assert done.returncode == 0 and "chatter" in done.stderr and "chatter" not in done.stdout


def test_setup_is_not_timed_and_is_told_the_largest_size(bench, tmp_path):
    source = """
        import asyncio

        async def setup(group, max_bytes):
            assert max_bytes == 64
            await asyncio.sleep(group.rank / 1000)

        async def allreduce(group, x, op, state):
            return await group.allreduce(x, op)
        """
    rows = bench("allreduce -g 3 -e 64 -n 1 -w 0 --json --algo", write(tmp_path, "mine.py", source)).rows
    assert [row["time_us"] < 2 for row in rows] == [True] * 4


@pytest.mark.parametrize("name", PAIR_OPERATIONS)
def test_the_tables_of_perftest(bench, name):
    shown = bench(f"{name} -b 8 -e 8 -n 10")
    (row,) = bench(f"{name} -b 8 -e 8 -n 10 --json").rows
    latency, bandwidth = ([float(cell) for cell in cells] for cells in shown.table if cells[0].isdigit())
    keys = ("min_us", "max_us", "p50_us", "time_us", "stdev_us", "p99_us", "p999_us")
    assert latency == pytest.approx([8, 10, *(row[key] for key in keys)], abs=0.001)
    peak, mean = (row[key] * 1e9 / 2**20 for key in ("peak_GBps", "algbw_GBps"))
    assert bandwidth == pytest.approx([8, 10, peak, mean, row["algbw_GBps"] * 1000 / 8], abs=0.01)
    # Two host links, two cables and a switch. Loads skip half of the host link's latency.
    one_way = 2 * (0.1 if name == "load" else 0.2) + 2 * 0.1 + 0.25
    ways = 2 if name in ("get", "load", "atomic") else 1
    assert row["time_us"] == pytest.approx(ways * one_way, rel=0.02)


@pytest.mark.parametrize("name", PAIR_OPERATIONS)
@pytest.mark.parametrize("loss", [0, 0.05])
def test_a_stream_is_right_and_never_beats_the_wire(bench, name, loss):
    (row,) = bench(f"{name} -g 2 -b 8K -e 8K -n 150 --set links.loss={loss} --json").rows
    assert row["wrong"] == 0 and row["algbw_GBps"] <= row["peak_GBps"] < LINE_RATE_GBPS
    if name in ("load", "atomic"):
        # At most 128 are outstanding, and each takes a round trip.
        assert row["peak_GBps"] < 128 * 8 / row["min_us"] / 1000
    elif not loss:
        assert row["algbw_GBps"] > 0.9 * LINE_RATE_GBPS


@pytest.mark.parametrize("name", ["put", "get", "send", "push"])
def test_one_transfer_of_nothing(bench, name):
    (row,) = bench(f"{name} -g 2 -b 0 -e 0 -n 1 -w 0 --json").rows
    assert (row["size"], row["peak_GBps"], row["wrong"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("alreduce", "did you mean 'allreduce'"),
        ("allreduce -b 1M -e 1K", "-b"),
        ("allreduce -e much", "-e"),
        ("allreduce -f 1.5", "-f"),
        ("allreduce -i 0", "-i"),
        ("allreduce -i 1", "-i"),
        ("allreduce -g 0", "-g"),
        ("allreduce -g 1", "-g 1: one rank uses no link"),
        ("allreduce --ranks 1", "one rank uses no link"),
        ("allreduce -G 10", "-G: only 0"),
        ("allreduce -n 0", "-n"),
        ("allreduce --iters=", "-n"),
        ("allreduce -w -1", "-w"),
        ("allreduce -c yes", "-c"),
        ("allreduce -d fp8", "-d"),
        ("allreduce -o xor", "-o"),
        ("allreduce -t 2", "-t"),
        ("allreduce -b 1000T", "memory"),
        ("allreduce --algo missing.py", "missing.py"),
        ("allreduce --algo switch --set switch.reduce_slots=0", "reduce_slots"),
        ("alltoall --algo switch", "--algo"),
        ("broadcast -r 8", "-r"),
        ("combine -d int8", "-d"),
        ("put --ranks 1", "two ranks"),
        ("put -d half", "-d"),
    ],
)
def test_bad_input_is_one_line_and_status_2(bench, line, named):
    shown = bench(line)
    assert (shown.status, shown.out, shown.err.count("\n")) == (2, "", 1) and named in shown.err


@pytest.mark.soak
def test_the_usual_sweep():
    done = cli("bench", "allreduce", "plain", "-b", 8, "-e", "8M", "-f", 2, "-n", 5, "-w", 1)
    table = Output(done.returncode, done.stdout, done.stderr).table
    assert done.returncode == 0
    assert [(int(row[0]), row[8], row[12]) for row in table] == [(2**n, "0", "0") for n in range(3, 24)]
