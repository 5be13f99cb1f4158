"""`--as-gpu`. The examples are held to their twins under gloo, and `scripts/gpu/` has the single idioms."""

import json
import re
from pathlib import Path

import pytest

import fabriclab
from tests.pytorch.gloo import under_gloo
from tests.support import ROOT, cli, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parent / "scripts/gpu"
CHECKS = sorted(
    name for path in SCRIPTS.glob("check_*.py") for name in re.findall(r"def (check_\w+)", path.read_text())
)
EXAMPLES = [ROOT / f"examples/gpu/{name}.py" for name in ("ddp", "fsdp2", "tensor_parallel")]
TORCHRUN = "torchrun", "dgx-h100", "--nproc-per-node=2"
# These edits turn an example into its twin for the CPU.
TO_THE_CPU = {
    r"torch\.cuda\.set_device\(device\)": "",
    r", (device_ids=\[local_rank\]|pin_memory=True)": "",
    r'f?"cuda[^"]*"': '"cpu"',
    "nccl": "gloo",
}
# One launch runs all the examples, since PyTorch is slow to start. So the first one's group serves them all.
IN_TURN = """
import os, runpy, sys
import torch.distributed as dist

destroy, dist.destroy_process_group = dist.destroy_process_group, lambda: None
for path in sys.argv[1:]:
    runpy.run_path(path)
    dist.init_process_group = lambda backend: None
is_gloo = dist.get_backend() == "gloo"
destroy()
if is_gloo:
    # The losses are out, so a crash in gloo's threads while Python shuts down must not fail the test.
    sys.stdout.flush()
    os._exit(0)
"""


def twin_of(example, folder):
    text = example.read_text()
    for pattern, replacement in TO_THE_CPU.items():
        text = re.sub(pattern, replacement, text)
    assert "cuda" not in text
    return write(folder, example.name, text)


def losses_in(output):
    return [float(each) for each in re.findall(r"loss (\d+\.\d+)", output)]


def test_the_examples_train_to_the_losses_of_their_twins_under_gloo(tmp_path):
    in_turn = write(tmp_path, "in_turn.py", IN_TURN)
    twins = [twin_of(example, tmp_path) for example in EXAMPLES]
    expected = losses_in(under_gloo(2, in_turn, *twins).stdout)
    done = cli(*TORCHRUN, "--as-gpu", in_turn, *EXAMPLES)
    assert done.returncode == 0, done.stderr
    assert len(expected) == 4 + 6 + 6
    assert losses_in(done.stdout) == pytest.approx(expected, abs=2e-6)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idioms")
    done = cli(*TORCHRUN, "--as-gpu", "--set=xpu.memory=40GiB", SCRIPTS / "idioms.py", folder)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check", CHECKS)
def test_idiom(outcomes, check):
    for of_rank in outcomes:
        assert of_rank[check] == "ok", of_rank[check]


def test_without_the_flag_the_error_suggests_it():
    done = cli("torchrun", "upn512", "--nproc-per-node=1", EXAMPLES[0])
    assert done.returncode == 1
    assert "add --as-gpu" in done.stderr


@pytest.mark.soak
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_races_and_timing_change_neither_the_calls_nor_the_time(example):
    job = {"script": example, "ranks": 2, "as_gpu": True}
    plain, checked, blank = (
        fabriclab.run("dgx-h100", workers=0, **job, **options)
        for options in ({}, {"races": True}, {"fidelity": "timing"})
    )
    assert plain.ok and checked.ok and blank.ok
    assert checked.races == []
    assert checked.digest == plain.digest
    assert blank.time_us == pytest.approx(plain.time_us, rel=0.02)


@pytest.mark.soak
def test_a_drill_takes_the_key_and_its_run_folder_replays(tmp_path):
    text = f"""
        topology: upn512
        job: {{script: {EXAMPLES[1]}, ranks: 2, as_gpu: true}}
        faults: ["flap=nic1-sw0,step=2,duration=5us"]
    """
    done = cli("drill", write(tmp_path, "d.yaml", text), "--workers=0", "--out=run", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    replayed = cli("replay", "run", cwd=tmp_path)
    assert "digest matches" in replayed.stdout, replayed.stderr


@pytest.mark.soak
def test_a_pipeline_with_a_middle_stage_has_no_race(tmp_path):
    source = """
        import torch
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        torch.distributed.init_process_group("nccl")
        rank = torch.distributed.get_rank()
        gpu = torch.device(rank)
        schedule = ScheduleGPipe(PipelineStage(torch.nn.Linear(2, 2).to(gpu), rank, 3, gpu), 3)
        schedule.step(*([torch.ones(3, 2, device=gpu)] if rank == 0 else []))
    """
    script = write(tmp_path, "stages.py", source)
    result = fabriclab.run("dgx-h100", script=script, ranks=3, as_gpu=True, races=True, workers=0)
    assert result.races == []
    assert result.ok


@pytest.mark.soak
def test_a_script_that_quits_for_want_of_gpus_is_told_of_the_flag(tmp_path):
    script = write(tmp_path, "quits.py", "import torch\nif torch.cuda.device_count() < 1:\n    exit()\n")
    done = cli("torchrun", "upn512", "--nproc-per-node=1", script)
    assert done.returncode == 0
    assert "if it needs one, add --as-gpu" in done.stderr
