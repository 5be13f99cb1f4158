"""Smaller worlds, survivors and elastic restarts. Run by `make test-torch`."""

import json
import re
from pathlib import Path

import pytest

import fabriclab
from tests.support import ROOT, cli, cli_json, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).parent / "scripts"
TWO_SHRINKS = ["to 2 ranks, without rank 1", "to 1 rank, without rank 0"]


def events(result, kind):
    return [event["what"] for event in result["timeline"] if event["event"] == kind]


def test_worlds_of_any_size_and_numbering_get_the_right_data():
    done = cli("torchrun", "plain", "--nproc=3", "./worlds.py", cwd=SCRIPTS)
    assert done.returncode == 0, done.stderr


def test_survivors_end_with_the_weights_of_one_process_and_need_no_restart(tmp_path):
    import torch

    weights = torch.zeros(8, dtype=torch.float64)
    for step in range(10):
        x = torch.randn(48, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        weights -= 0.2 * x.T @ x @ (weights - torch.arange(8)) / 48

    flags = "--json", "--nproc=3", "--max-restarts=1", "--fault=kill=xpu0,step=3,after=2us", "--out=run"
    done = cli("torchrun", "upn512", *flags, ROOT / "examples/survivors.py", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert result["ok"] and events(result, "shrunk") == ["to 2 ranks, without rank 0"], done.stderr
    assert not events(result, "restarted") and not events(result, "replaced")
    assert json.loads(re.search(r"2 ranks end with (.*)", done.stderr)[1]) == pytest.approx(weights.tolist())
    assert "digest matches" in cli("replay", "run", "--workers=2", cwd=tmp_path).stdout


def test_survivors_go_on_in_a_new_group_and_then_in_a_backend_that_they_build():
    faults = ["kill=xpu1,step=1", "kill=xpu0,step=4"]
    ways = ["new_group", "own_backend"]
    result = fabriclab.torchrun("plain", SCRIPTS / "goes_on.py", args=ways, nproc_per_node=3, faults=faults)
    assert result.ok
    assert [each.what for each in result.timeline if each.event == "shrunk"] == TWO_SHRINKS


def test_survivors_that_learn_of_a_death_by_heartbeats_go_on():
    flags = "--json", "--nproc=2", "--fault=kill=xpu0,at=500ms"
    result = json.loads(cli("torchrun", "plain", *flags, SCRIPTS / "heartbeats.py").stdout)
    assert result["ok"] and events(result, "shrunk") == ["to 1 rank, without rank 0"]


@pytest.mark.soak
def test_a_subgroup_that_also_leaves_out_the_living_excuses_no_death():
    flags = "--nproc=3", "--fault=kill=xpu0,at=500ms"
    done = cli("torchrun", "plain", *flags, SCRIPTS / "heartbeats.py", "each alone")
    assert done.returncode == 1 and "PeerUnreachable on rank 0" in done.stdout, done.stderr


@pytest.mark.soak
def test_a_drill_goes_on_in_a_new_group_and_then_shrinks_that(tmp_path):
    text = f"""
        topology: plain
        job: {{script: {SCRIPTS / "goes_on.py"}, args: [new_group, shrink_group], nproc_per_node: 3}}
        faults: ["kill=xpu1,step=1", "kill=xpu0,step=4"]
    """
    (report,) = cli_json("drill", write(tmp_path, "d.yaml", text), "--workers=0")["drills"]
    assert report["ok"], report
    assert events(report["result"], "shrunk") == TWO_SHRINKS


def test_a_script_that_only_swallows_a_death_fails():
    flags = "--nproc=2", "--fault=kill=xpu1,step=1"
    done = cli("torchrun", "plain", *flags, SCRIPTS / "goes_on.py", "gives_up")
    assert done.returncode == 1 and "PeerUnreachable on rank 1" in done.stdout, done.stderr


@pytest.fixture(scope="module")
def elastic(tmp_path_factory):
    """Two servers of two ranks, with no spare. The first loses an xPU."""
    folder = tmp_path_factory.mktemp("elastic")
    line = """
        --json --set shape.xpus=4 --set shape.xpus_per_host=2 --fault kill=xpu1,step=1
        --nnodes 1:2 --nproc_per_node gpu --max-restarts 1 --restart-time 45s
        --master-addr localhost --master-port 29501 --rdzv-id seven --role trainer
        --log-dir logs --tee 1 -r 1:2 --local-ranks-filter 1 --duplicate-stdout-filters place
    """
    done = cli("torchrun", "dgx-h100", *line.split(), SCRIPTS / "places.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    (logs,) = folder.glob("logs/seven_*")
    return json.loads(done.stdout), done.stderr, logs


def test_an_elastic_job_restarts_without_the_node_that_lost_a_rank(elastic):
    result, _, logs = elastic
    assert events(result, "shrunk") == ["to 2 ranks, without ranks 0, 1"]
    places = [path.read_text().splitlines()[0] for path in sorted(logs.glob("*/*/stdout.log"))]
    first = ["0 0 2 0 2 4", "1 1 2 0 2 4", "2 0 2 1 2 4", "3 1 2 1 2 4"]
    assert places == [f"place {each}" for each in (*first, "0 0 2 0 1 2", "1 1 2 0 1 2")]


def test_a_restart_takes_its_time(elastic):
    result, _, _ = elastic
    (restarted,) = (event["time_us"] for event in result["timeline"] if event["event"] == "restarted")
    assert 45e6 < result["time_us"] - restarted < 45e6 + 1000


def test_output_goes_where_torchrun_would_put_it(elastic):
    _, terminal, logs = elastic
    assert terminal.count("[trainer1]:localhost 29501 seven\n") == 3 and "[trainer0]" not in terminal
    # Local rank 1's stderr is in its log, and local rank 0's is filtered out.
    assert "error.json" not in terminal and not (logs / "attempt_1/0/stderr.log").exists()
    assert f"{logs}/attempt_1/1/error.json" in (logs / "attempt_1/1/stderr.log").read_text()
    assert (logs / "attempt_1/filtered_stdout.log").read_text() == "[trainer1]:place 1 1 2 0 1 2\n"
