"""Run by `make test-torch`, under a Python that has PyTorch."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import fabriclab
from tests.orchestrator.cluster.driving import eventually, is_gone
from tests.pytorch.gloo import under_gloo
from tests.support import COMMAND, ROOT, cli, cli_json, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPTS, EXAMPLE = Path(__file__).parent / "scripts", ROOT / "examples/transformer.py"
MISBEHAVE = "torchrun", "upn512", "--nproc-per-node=2", SCRIPTS / "misbehave.py"


def load(path):
    import torch

    return torch.load(path)


def assert_close(got, expected, **tolerance):
    import torch

    torch.testing.assert_close(got, expected, **tolerance)


def assert_all_gone(text):
    pids = [int(each) for each in re.findall(r"pid (\d+)", text)]
    assert pids
    eventually(lambda: all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in pids), 10)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.soak)])
def test_five_kinds_of_parallelism_train_as_under_gloo(tmp_path, ranks):
    folders = tmp_path / "gloo", tmp_path / "ours"
    for folder in folders:
        folder.mkdir()
    under_gloo(ranks, SCRIPTS / "parallel.py", folders[0])
    job = f"--nproc-per-node={ranks}", SCRIPTS / "parallel.py"
    done = cli("torchrun", "upn512", *["--compute-rate=1TFLOPS"] * (ranks == 2), *job, folders[1])
    assert done.returncode == 0, done.stderr
    for rank in range(ranks):
        expected, got = (load(folder / f"{rank}.pt") for folder in folders)
        assert len(got) == 9
        assert_close(got, expected)
    assert all(name in done.stdout for name in ("allreduce", "reduce_scatter", "alltoall", "send"))


def test_every_call_of_a_process_group():
    lossy = "--set=links.retry=false", "--set=links.loss=2%"
    done = cli(
        "torchrun", "--nproc_per_node", 3, "upn512", *lossy, SCRIPTS / "calls.py", "--seed", "x y", "-m"
    )
    assert done.returncode == 0, done.stderr


def train(checkpoint, *flags):
    planes = "--set=shape.planes=2", "--set=links.retry=false"
    words = "torchrun", "upn512", "--json", "--nproc-per-node=2", *planes, *flags
    done = cli(*words, EXAMPLE, "--steps=5", "--checkpoint", checkpoint)
    return done, load(checkpoint)[0]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    done, weights = train(tmp_path_factory.mktemp("clean") / "state")
    return json.loads(done.stdout), weights


@pytest.mark.parametrize("placements", [[5], pytest.param([0, 5], marks=pytest.mark.soak)])
def test_faults_change_the_time_and_no_bit_and_repeat_in_any_placement(clean, tmp_path, placements):
    faults = (
        "--set=links.loss=1%",
        "--fault=flap=nic1-sw1,step=2,after=3us,duration=5us",
        "--fault=kill=sw0,step=3,after=5us",
    )
    runs = [train(tmp_path / f"{workers}", *faults, f"--workers={workers}") for workers in placements]
    first, *others = (json.loads(done.stdout) for done, _ in runs)
    assert first["ok"] and first["time_us"] > 1.2 * clean[0]["time_us"]
    assert all(other["digest"] == first["digest"] for other in others)
    assert all(fault["fired_us"] for fault in first["faults"]) and first["counters"]["retransmitted"]
    assert_close(runs[0][1], clean[1], rtol=0, atol=0)


def test_the_account_has_every_gradient(clean):
    (job,), size = clean[0]["jobs"], sum(4 * each.numel() for each in clean[1].values())
    (allreduce,) = (each for each in job["collectives"] if each["collective"] == "allreduce")
    assert (allreduce["bytes"], allreduce["group"]) == (5 * size, [0, 1])
    assert len(job["waiting"]) == len(job["steps_us"]) == 5 and min(job["waiting"]) > 0.7
    assert [rank["result"] for rank in clean[0]["ranks"]] == [None, None]


@pytest.mark.soak
def test_a_script_that_checkpoints_survives_a_killed_xpu(clean, tmp_path):
    restarting = "--max-restarts=1", "--restart-time=30s"
    done, weights = train(tmp_path / "state", *restarting, "--fault=kill=xpu1,step=3,after=5us")
    result = json.loads(done.stdout)
    assert 30e6 < result["time_us"] < 30.01e6
    assert result["ok"] and [rank["device"] for rank in result["ranks"]] == ["xpu0", "xpu2"]
    assert "restarted" in [each["event"] for each in result["timeline"]]
    assert_close(weights, clean[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("deeds", "told"),
    [
        (
            "raises fails",
            r"(?s)rank 0: SystemExit: the script exited with status 3.*"
            r"rank 1: ZeroDivisionError: division by zero.*misbehave\.py",
        ),
        (
            "exits",
            r"caught DistBackendError PeerUnreachable: allreduce.* depends on rank 1, whose script has ended",
        ),
        (
            "crashes cuda",
            r"(?s)rank 0: .*an xPU is not a CUDA device.*process of rank 1 was killed by SIGKILL",
        ),
        pytest.param(
            "differs",
            r"CollectiveMismatch: .*rank 0 called allreduce.*rank 1 called broadcast",
            marks=pytest.mark.soak,
        ),
        ("forgets", r"CollectiveMismatch: .*rank 1 called allreduce\(4 x fp32"),
    ],
)
def test_a_rank_that_misbehaves_ends_the_job_and_is_named(deeds, told):
    done = cli(*MISBEHAVE, *deeds.split())
    assert done.returncode == 1 and re.search(told, done.stdout + done.stderr), done.stderr
    assert_all_gone(done.stdout)


def test_a_rank_that_never_returns_is_named():
    done = cli(*MISBEHAVE[:2], "--ranks=2", "--stall-limit=20s", "--workers=2", MISBEHAVE[-1], "spins")
    assert done.returncode == 1 and "rank 1 has run for 20 s" in done.stderr
    assert_all_gone(done.stdout)


def test_a_killed_xpu_kills_its_rank_and_the_other_gets_a_runtime_error():
    done = cli(*MISBEHAVE[:3], "--fault=kill=xpu1,step=3", "--workers=17", MISBEHAVE[-1], "")
    assert done.returncode == 1 and "caught DistBackendError PeerUnreachable" in done.stdout
    assert "dead-device at xpu1" in done.stdout
    assert_all_gone(done.stdout)


def test_a_rank_that_raised_is_started_again_with_the_others():
    done = cli(*MISBEHAVE[:3], "--max-restarts=2", MISBEHAVE[-1], "raises")
    assert done.returncode == 0 and "after ZeroDivisionError on rank 1" in done.stdout
    assert len(set(re.findall(r"child, pid \d+", done.stdout))) == 4


def test_no_rank_outlives_the_command():
    with subprocess.Popen([*COMMAND, *MISBEHAVE, "spins"], stdout=subprocess.PIPE, text=True) as process:
        text = ""
        while text.count("\n") < 2:
            text += process.stdout.readline()
        process.kill()
    assert_all_gone(text)


@pytest.mark.soak
def test_a_drill_of_a_script_replays_and_a_slow_host_changes_nothing(tmp_path):
    job = f"job: {{script: {MISBEHAVE[-1]}, args: [dawdles], ranks: 2}}"
    drill = write(
        tmp_path, "d.yaml", f"topology: plain\n{job}\nfaults: ['flap=nic0-sw0,step=2,duration=30us']"
    )
    (report,) = cli_json("drill", drill, "--workers=0", "--out", tmp_path / "run")["drills"]
    assert report["ok"] and report["slowdown"] > 1.2
    manifest = tmp_path / "run/run.json"
    manifest.write_text(manifest.read_text().replace("dawdles", "hurries"))
    assert cli("replay", tmp_path / "run").returncode == 0


def test_computing_is_charged_by_its_operations_and_overlaps_the_gradients(tmp_path, monkeypatch):
    source = """
        import torch
        torch.distributed.init_process_group()
        layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.2)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.ones(32, 256, requires_grad=True)).sum().backward()
            optimiser.step()
    """
    monkeypatch.chdir(write(tmp_path, "layers.py", source).parent)
    result = fabriclab.run("plain", module="layers", ranks=2, compute_rate="1TFLOPS")
    # Three products a layer, each of 2 x 32 x 256 x 256 operations.
    computing, exchanging = 8 * 3 * 2 * 32 * 256 * 256 / 1e6, 8 * 256 * 256 * 4 * 8 / 400e3
    step, waiting = result.steps_us[-1], result.jobs[0].waiting[-1]
    # It takes 1 us to react to the step, and to each of the one or two buckets that it has to wait for.
    assert step * (1 - waiting) == pytest.approx(computing + 2.5, abs=0.51)
    assert exchanging / 8 < step * waiting < exchanging / 4


def test_the_cpus_fused_kernels_count_as_their_parts_do():
    import torch

    from fabriclab.pytorch.counting import Counting

    def operations(layer, *inputs):
        with Counting(line := SimpleNamespace(operations=0)):
            layer(*inputs)
        return line.operations

    x, layer = torch.ones(2, 5, 16), torch.nn.TransformerEncoderLayer(16, 4, 32, dropout=0, batch_first=True)
    attention = 2 * 10 * 4 * 16 * 16 + 2 * 2 * 10 * 5 * 16
    assert operations(layer, x) == attention + 2 * 2 * 10 * 16 * 32
    with torch.no_grad():
        assert operations(layer.eval(), x) == attention + 2 * 2 * 10 * 16 * 32
        assert operations(layer.self_attn, x, x, x) == attention
    assert operations(torch.nn.LSTM(16, 8), x) == 2 * 10 * 4 * 8 * (16 + 8)
    assert operations(torch.nn.LazyLinear(3), x) == 2 * 10 * 16 * 3


def test_a_missing_script_launches_nothing():
    done = cli("torchrun", "upn512", "missing.py")
    assert done.returncode == 2 and "missing.py" in done.stderr and done.stderr.count("\n") == 1


def test_importing_torch_elsewhere_is_not_affected():
    check = (
        "import sys, torch; assert 'fabriclab' not in [*sys.modules, *torch.distributed.Backend.backend_list]"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
