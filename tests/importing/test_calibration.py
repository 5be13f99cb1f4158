import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fabriclab
from benchmarks import hardware
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.bench.nccl_log import Case, read_log
from tests.support import cli, cli_json, counted, write

OLD = """\
# nThread 1 nGpus 2 minBytes 1 maxBytes 8589934592 step: 2(factor) warmup iters: 5 iters: 20 validation: 0
#   Rank  0 Pid 7 on box device  0 [0x00] GPU
#   Rank  1 Pid 7 on box device  1 [0x00] GPU
#       size         count    type   redop     time   algbw   busbw  error     time   algbw   busbw  error
box:7:7 [0] NCCL INFO Launch mode Parallel
           0             0   float     sum    30.10    0.00    0.00    N/A    30.05    0.00    0.00    N/A
        4096          1024   float     sum    32.00    0.13    0.13  0e+00    31.00    0.13    0.13  0e+00
      262144         65536   float     sum    40.00    6.55    6.55  0e+00    41.00    6.39    6.39  0e+00
      262144         65536   float     sum    50.00    5.24    5.24  0e+00    41.00    6.39    6.39  0e+00
  2147483648     536870912   float     sum    16000  134.22  134.22    N/A    16000  134.22  134.22    N/A
  4294967296    1073741824   float     sum    320
"""
NEW = """\
[1,0]<stdout>:# Collective test starting: broadcast_perf
[1,0]<stdout>:   4096  2048  half  none  1  32.00  0.13  0.13  0  31.0  0.13  0.13  N/A  2026-01-01
[1,0]<stdout>:   8192  4096  half  none  1  32.00  0.26  0.26  7  31.0  0.26  0.26  0
[1,0]<stdout>:   8192  8192  f8e4m3  none  1  32.00  0.26  0.26  0  31.0  0.26  0.26  0
"""
FOUR = {"shape.xpus": 4, "switch.reduce_slots": 0}


def usable(folder, text):
    log = read_log(write(folder, "log", text))
    times, skipped = log.usable(0, 2**28)
    return log.ranks, log.collective, times, [(each.line, each.reason) for each in skipped]


def test_logs_of_old_and_new_versions_are_read(tmp_path):
    skipped = [(6, "empty"), (9, "a repeat"), (10, "above 256 MiB"), (11, "cut short or damaged")]
    for text, op in ((OLD, "sum"), (OLD.replace("sum", "   ").replace("\n", "\r\n"), None)):
        times = {Case(4096, "fp32", op, None): 32, Case(262_144, "fp32", op, None): 40}
        assert usable(tmp_path, text) == (2, None, times, skipped)
    assert usable(tmp_path, OLD.replace("  32.00", "[0]  32.00")) == usable(tmp_path, OLD)
    skipped = [(3, "wrong in the log"), (4, "of the type f8e4m3")]
    assert usable(tmp_path, NEW) == (None, "broadcast", {Case(4096, "fp16", None, 1): 32}, skipped)


@counted(200, 20_000)
def test_the_reader_survives_damage(tmp_path, count):
    @settings(max_examples=count)
    @given(
        st.sampled_from([OLD, NEW]),
        st.integers(0, len(OLD)),
        st.integers(0, 40),
        st.text("0123456789 .e-+n#\n²", max_size=6),
    )
    def survives(text, at, length, insertion):
        try:
            times = usable(tmp_path, text[:at] + insertion + text[at + length :])[2]
        except fabriclab.ConfigError as error:
            assert str(error).startswith(str(tmp_path / "log"))
        else:
            assert all(0 < time < 1e12 for time in times.values())

    survives()


def test_a_benchmark_runs_the_logs_rows_in_bursts_and_lists_the_rest(tmp_path):
    flags = "bench", "allreduce", "plain", "--against", write(tmp_path, "log", OLD)
    told = cli_json(*flags)
    ours = [
        fabriclab.run("plain", size=size, ranks=2, set={"transport.burst": "auto"}).time_us
        for size in (4096, 262_144)
    ]
    errors = np.array(ours) / [32, 40] - 1
    assert [row["error"] for row in told["rows"]] == pytest.approx(errors)
    assert (told["mean_error"], told["burst"]) == (pytest.approx(np.abs(errors).mean()), "auto")
    assert "# skipped line 10: above 256 MiB (2 GiB)" in cli(*flags).stdout


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["bench", "allgather", "plain", "--against", "old"], "not those of allgather"),
        (["bench", "reduce", "plain", "--against", "new"], "is a log of broadcast"),
        (["bench", "put", "plain", "--against", "old"], "times collectives"),
        (["bench", "allreduce", "plain", "--against", "old", "-g1"], "shape.xpus=2"),
        (["bench", "allreduce", "plain", "--against", "old", "-f4"], "the log gives the rows"),
        (["bench", "allreduce", "plain", "--against", "old", "-b1M"], "no row can be used"),
        (["calibrate", "old", "plain"], "--collective"),
        (["calibrate", "old", "plain", "--collective=allreduce"], "too little to fit"),
        (["calibrate", "old", "plain", "--out=new"], "never overwritten"),
        (["bench", "allreduce", "plain", "--against", "both"], ":12: a second test"),
        (["calibrate", "empty", "plain"], "no whole row"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(tmp_path, words, told):
    files = {
        write(tmp_path, name, text)
        for name, text in (("old", OLD), ("new", NEW), ("empty", ""), ("both", 2 * OLD))
    }
    done = cli(*words, cwd=tmp_path)
    assert done.returncode == 2 and told in done.stderr and set(tmp_path.iterdir()) == files


def added_by(figures, base=FOUR, **job):
    with_them, without = (fabriclab.run("plain", set=base | each, **job).time_us for each in (figures, {}))
    return with_them - without


@pytest.mark.parametrize(
    ("collective", "algo", "steps"),
    [("allreduce", "ring", 6), ("allgather", "ring", 3), ("alltoall", "direct", 1), ("broadcast", "ring", 3)],
)
def test_software_costs_each_call_and_each_step_on_the_critical_path(collective, algo, steps):
    figures = {"host.call_cost": "7us", "host.step_cost": "20us"}
    assert added_by(figures, collective=collective, algo=algo, size="256KiB") == pytest.approx(
        7 + 20 * steps, abs=0.3
    )


def test_a_small_step_costs_less():
    as_small = 1000 / 1e9 * 1e6
    added = added_by({"host.step_cost": "3us", "host.small_rate": "1GB/s"}, algo="ring", size=4000)
    assert added == pytest.approx(6 / (1 / 3 + 1 / as_small), abs=0.01)


def test_the_engines_price_and_when_it_is_worth_paying():
    job, bare = {"size": "2MiB", "algo": "switch"}, 2**21 * (4160 / 4096) * 8 / 400e3
    assert added_by({"host.offload_cost": "9us"}, {}, **job) == pytest.approx(9)
    assert added_by({"switch.reduce_efficiency": 0.5}, {}, **job) == pytest.approx(bare, rel=0.02)
    chosen = [
        fabriclab.run(
            "plain", size="2MiB", collective=name, ranks=ranks, set={"switch.reduce_efficiency": 0.7}
        ).algorithms[name]
        for name, ranks in (("allreduce", 8), ("allreduce", 4), ("allgather", 8))
    ]
    assert chosen == [["switch"], ["ring"], ["ring"]]


def test_a_links_efficiency_acts_on_any_frame(tmp_path):
    flows = write(tmp_path, "f.csv", "src,dst,size\n0,1,2MiB")
    assert added_by({"links.efficiency": "80%"}, flows=flows) == pytest.approx(
        0.25 * 2**21 * (4160 / 4096) * 8 / 400e3, rel=0.02
    )


@pytest.mark.parametrize(
    "fault", ["kill=sw0,at=25us", "flap=nic1-sw0,at=25us,duration=60us", "kill=xpu2,at=25us"]
)
def test_a_slow_engine_and_late_messages_are_right_or_loud_in_any_placement(fault):
    figures = {
        "shape.xpus": 3,
        "shape.planes": 2,
        "switch.reduce_efficiency": 0.1,
        "host.step_cost": "2us",
        "links.loss": 0.01,
    }
    runs = [
        fabriclab.run(
            "plain",
            size="256KiB",
            algo="switch",
            iters=2,
            set=figures,
            faults=[fault],
            workers=n,
            check=False,
        )
        for n in (0, 3)
    ]
    assert runs[0].digest == runs[1].digest and runs[0].ok == ("xpu2" not in fault)
    assert {rank.error.type for rank in runs[0].ranks if rank.error} <= {"PeerUnreachable"}


def test_calibration_finds_the_figures_of_a_closed_form(tmp_path):
    """A ring of three, whose four steps each move a third of the bytes, on a fabric that has engines."""
    call, step, knee, efficiency, lines = 12, 4, 100_000, 0.8, ["# Rank 0 a", "# Rank 1 a", "# Rank 2 a"]
    for size in (3 * 2**power for power in range(15, 22)):
        piece = size / 3
        time = call + 4 * (step * piece / (piece + knee) + 0.85 + piece * (4160 / 4096) / 50e3 / efficiency)
        lines.append(
            f"{size} {size // 4} float sum {time:.2f} {size / time / 1e3:.2f} {size / time / 750:.2f} N/A"
        )
    log, profile = write(tmp_path, "log", "\n".join(lines)), tmp_path / "fitted.yaml"
    told = cli_json("calibrate", log, "plain", "--out", profile)
    found = told["figures"]
    assert told["mean_error"] < 0.01 and found["links.efficiency"] == pytest.approx(efficiency, rel=0.02)
    assert [parse_time(found[f"host.{key}_cost"]) / 1e6 for key in ("call", "step")] == pytest.approx(
        [call, step], rel=0.25
    )
    assert parse_rate(found["host.small_rate"]) == pytest.approx(8e6 * knee / step, rel=0.5)
    assert (
        "a fit" in profile.read_text()
        and fabriclab.run({"profile": str(profile)}, size=64).time_us > 0.75 * call
    )


def test_the_nvlink_profile_is_within_a_tenth_of_the_h100s_up_to_16_mib(tmp_path):
    log = hardware.write_log(tmp_path / "log", "allreduce", hardware.H100_ALLREDUCE)
    assert cli_json("bench", "allreduce", "nvlink", "--against", log, "-b1M", "-e16M")["mean_error"] < 0.1


@pytest.mark.soak
@pytest.mark.timeout(1500)
def test_the_fit_to_the_h100s_and_the_prediction_for_the_a100s(tmp_path):
    errors = {
        name: each["mean_error_from_1MiB"]
        for name, each in (hardware.h100(tmp_path) | hardware.a100(tmp_path)).items()
    }
    assert errors["H100 allreduce, fitted"] <= 0.1 and errors["A100 allgather, predicted"] <= 0.2
    bundled = cli_json("bench", "allreduce", "nvlink", "--against", tmp_path / "h100.log", "-b1M", "-c0")
    assert len(bundled["rows"]) == 9 and bundled["mean_error"] <= 0.1
