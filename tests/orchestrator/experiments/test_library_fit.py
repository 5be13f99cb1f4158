"""`calibrate` on a topology with a library. The logs are written from machines whose figures we know."""

import time

import pytest

import fabriclab
from benchmarks.nccl import Sweep, write_log
from fabriclab.core.units import parse_time
from fabriclab.orchestrator.experiments.bench import against
from tests.support import cli

SIZES = [2**power for power in range(10, 33, 3)]
MACHINE = {"links.efficiency": 0.6, "nccl.launch": "20us", "nccl.ll_proxy": "12us"}


def log_of(folder, nodes, gpus, collective="allreduce", keys=MACHINE):
    shape = {"shape.xpus": gpus, "shape.xpus_per_host": gpus // nodes}
    job = {"collective": collective, "dtype": "fp16", "set": keys | shape, "fidelity": "flow"}
    times = {size: round(fabriclab.run("dgx-a100", size=size, **job).time_us, 2) for size in SIZES}
    return write_log(folder, Sweep("machine", "", nodes, gpus, collective), times)


@pytest.mark.slow
def test_logs_of_one_server_and_of_several_give_back_the_machines_figures(tmp_path):
    logs = [log_of(tmp_path, 1, 2), log_of(tmp_path, 1, 8, "allgather"), log_of(tmp_path, 8, 32)]
    result = fabriclab.calibrate(logs, "dgx-a100", out=tmp_path / "fitted.yaml")
    assert (result.fidelity, [log.ranks for log in result.logs]) == ("flow", [2, 8, 32])
    assert result.mean_error < 0.01
    assert result.figures["links.efficiency"] == pytest.approx(0.6, rel=0.02)
    for key in ("nccl.launch", "nccl.ll_proxy"):
        assert parse_time(result.figures[key]) == pytest.approx(parse_time(MACHINE[key]), rel=0.05)
    assert result.untold["nccl.nvls_start"] == "no row depends on it"
    # It predicts a collective and a size of cluster that it has not seen, and has kept its own size.
    unseen = log_of(tmp_path, 4, 32, "reduce_scatter")
    assert (
        fabriclab.bench("reduce_scatter", result.profile, against=unseen, fidelity="flow").mean_error < 0.03
    )
    assert len(fabriclab.run(result.profile, size=8, fidelity="flow").ranks) == 16


@pytest.mark.slow
def test_the_figures_that_a_log_cannot_tell_are_named_and_left_alone(tmp_path):
    log = log_of(tmp_path, 1, 4)
    done = cli("calibrate", log, "dgx-a100", "--out", tmp_path / "fitted.yaml")
    assert "fitted     nccl.launch: 20.0" in done.stdout
    assert "untold     nccl.ll_proxy stays as it was: no row depends on it" in done.stdout
    assert "nccl.ll_hop stays as it was: the rows cannot tell it from nccl.launch" in done.stdout
    assert "ll_proxy" not in (tmp_path / "fitted.yaml").read_text()
    assert "warning" not in done.stderr + cli("check", tmp_path / "fitted.yaml").stderr


@pytest.mark.slow
def test_a_cluster_takes_the_size_and_the_servers_of_its_log(tmp_path):
    log = log_of(tmp_path, 16, 32, keys={})
    result = fabriclab.bench("allreduce", "dgx-a100", against=log, fidelity="flow")
    assert result.ranks == 32 and len(result.rows) == len(SIZES) and result.mean_error < 0.001


def test_logs_that_cannot_be_fitted_are_refused(tmp_path):
    log = write_log(tmp_path, Sweep("machine", "", 3, 6, "allreduce"), dict.fromkeys(SIZES, 100))
    with pytest.raises(fabriclab.ConfigError, match="without a library, a fit is of one log"):
        fabriclab.calibrate([log, log], "nvlink", out=tmp_path / "fitted.yaml")
    log.write_text(log.read_text().replace("Pid 2 on server1", "Pid 2 on server0"))
    with pytest.raises(fabriclab.ConfigError, match="6 ranks are spread unevenly over 3 hosts"):
        fabriclab.calibrate(log, "dgx-h100", out=tmp_path / "fitted.yaml")
    assert not (tmp_path / "fitted.yaml").exists()


def test_one_row_of_a_much_slower_machine_is_fitted(tmp_path):
    log = write_log(tmp_path, Sweep("machine", "", 1, 2, "allreduce"), {1024: 200})
    assert fabriclab.calibrate(log, "dgx-a100", out=tmp_path / "fitted.yaml").mean_error < 0.001


def test_an_alltoall_alone_leaves_the_rates_of_rings_as_they_are(tmp_path):
    log = write_log(tmp_path, Sweep("machine", "", 1, 2, "alltoall"), {2**10: 12, 2**18: 40, 2**22: 90})
    untold = fabriclab.calibrate(log, "dgx-a100", out=tmp_path / "fitted.yaml").untold
    assert untold["nccl.ll_rate"] == untold["nccl.channel_rate"] == "it takes another collective's log"


def test_a_log_of_many_ranks_is_thinned_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(against, "_RANKS_OF_ALL_ROWS", 2 * 4)
    times = {2**power: 20 for power in range(3, 10)}
    log = write_log(tmp_path, Sweep("machine", "", 1, 2, "allreduce"), times)
    result = fabriclab.calibrate(log, "dgx-a100", out=tmp_path / "fitted.yaml")
    assert [row.size for row in result.rows] == [8, 32, 128, 512]
    assert [each.size for each in result.skipped if "for speed" in each.reason] == [16, 64, 256]


@pytest.mark.soak
@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_a_log_of_a_thousand_gpus_is_fitted_in_a_minute(tmp_path, collective):
    times = {2**power: round(400 + 2**power / 40_000, 2) for power in range(12, 35)}
    log = write_log(tmp_path, Sweep("machine", "", 128, 1024, collective), times)
    started = time.process_time()
    fabriclab.calibrate(log, "dgx-h100", out=tmp_path / "fitted.yaml")
    assert time.process_time() - started < 60


def test_small_rows_that_no_figures_can_meet_get_a_warning(tmp_path):
    log = write_log(tmp_path, Sweep("machine", "", 1, 2, "allreduce"), {8: 100, 16: 10, 32: 100})
    with pytest.warns(UserWarning, match="do not trust it for that allreduce below 1 MiB"):
        fabriclab.calibrate(log, "dgx-a100", out=tmp_path / "fitted.yaml")
