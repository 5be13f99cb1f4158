import numpy as np
import pytest

import fabriclab
from benchmarks import hardware
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.experiments.bench.calibration import with_enough_sizes
from fabriclab.orchestrator.experiments.bench.nccl_log import read_log
from fabriclab.orchestrator.experiments.bench.nccl_table import collective_in
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.orchestrator.experiments.logs import NEW, OLD, printed
from tests.support import cli, cli_json, write

FOUR = {"shape.xpus": 4, "switch.reduce_slots": 0}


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
        (["bench", "allgather", "plain", "--against", "old"], "a log of allreduce, not of allgather"),
        (["bench", "reduce", "plain", "--against", "new"], "is a log of broadcast"),
        (["bench", "put", "plain", "--against", "old"], "times collectives"),
        (["bench", "allreduce", "plain", "--against", "old", "--set=shape.xpus=1"], "shape.xpus=2"),
        (["bench", "allreduce", "plain", "--against", "old", "-f4"], "the log gives the rows"),
        (["bench", "allreduce", "plain", "--against", "old", "-b1M"], "no row can be used"),
        (["calibrate", "unchecked", "plain"], "(allreduce or sendrecv); name it with --collective"),
        (["calibrate", "old", "plain", "--collective=allreduce"], "too little to fit"),
        (["calibrate", "old", "plain", "--out=new"], "never overwritten"),
        (["calibrate", "empty", "plain"], "no whole row"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(tmp_path, words, told):
    texts = {"old": OLD, "new": NEW, "empty": "", "unchecked": OLD.replace("0e+00", "  N/A")}
    files = {write(tmp_path, name, text) for name, text in texts.items()}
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


@pytest.mark.slow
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
@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_sweep_that_starts_late_is_fitted_on_rows_that_are_too_large_to_run(tmp_path, monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.experiments.bench.against._USUAL_MAXBYTES", "1M")
    sizes = [2**power for power in range(19, 27)]
    log = read_log(write(tmp_path, "log", printed("broadcast", 2, sizes) + printed("allreduce", 2, sizes)))
    fabric = load_topology("plain")
    request = with_enough_sizes(log, SweepRequest(collective_in(log, 8)), fabric)
    assert (request.name, request.maxbytes) == ("allreduce", str(sizes[5]))
    assert with_enough_sizes(log, SweepRequest("allreduce", maxbytes="2M"), fabric).maxbytes == "2M"


@pytest.mark.soak
def test_a_sweep_from_32_mib_calibrates_with_no_flag(tmp_path):
    log = write(tmp_path, "log", printed("allreduce", 2, [2**power for power in range(25, 35)]))
    told = cli_json("calibrate", log, "plain", "--out", tmp_path / "fitted.yaml")
    assert len(told["rows"]) == 4 and told["mean_error"] < 0.01
    # The log streams at 20 GB/s, and the wires carry 50 less their headers.
    assert told["figures"]["links.efficiency"] == pytest.approx(20 / 50 * 4160 / 4096, rel=0.01)


@pytest.mark.slow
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
