"""One run of a script neither resumes from another's checkpoint nor spoils it. Run by `make test-torch`."""

import os
from pathlib import Path

import pytest

from tests.support import cli, write

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPT = Path(__file__).parent / "scripts/resumes.py"


def drill(folder, checkpoint, fault, *flags, ranks=2, **options):
    text = f"""
        topology: plain
        job: {{script: {SCRIPT}, args: ["{checkpoint}"], ranks: {ranks}, max_restarts: 1}}
        faults: ["{fault}"]
    """
    return cli("drill", write(folder, "d.yaml", text), "--workers=0", *flags, cwd=folder, **options)


def test_each_run_has_a_fresh_folder_that_lasts_through_a_restart(tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = drill(
        tmp_path, "{checkpoints}/state.pt", "kill=xpu1,step=2,after=2us", "--out=run", env=environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    starts = [line for line in done.stderr.splitlines() if line.startswith("starts at")]
    assert starts == ["starts at 0 in []", "starts at 2 in ['state.pt']", "starts at 0 in []"]
    replayed = cli("replay", "run", cwd=tmp_path, env=environment | {"SLOW_RANK": "1"})
    assert "digest matches" in replayed.stdout and "dawdles" in replayed.stdout + replayed.stderr
    assert not list(temporary.glob("fabriclab-*"))


def test_a_drill_fails_if_its_second_run_would_resume_from_the_first(tmp_path):
    done = drill(tmp_path, "state.pt", "flap=nic0-sw0,step=2,duration=5us", ranks=1)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "state.pt, which its first run wrote" in done.stdout and "{checkpoints}" in done.stdout
    # The checkpoint is still there, so now neither run has anything left to train.
    again = drill(tmp_path, "state.pt", "flap=nic0-sw0,duration=1us", ranks=1)
    assert again.returncode == 1 and "never stepped its optimiser" in again.stdout


def test_a_replay_leaves_the_users_files_as_they_are(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    words = "torchrun", "plain", "--nproc-per-node=1", "--out=run", SCRIPT, "{checkpoints}/state.pt", "saves"
    assert cli(*words, cwd=tmp_path).returncode == 0
    before = files()
    assert sorted(before) == ["appended.txt", "rank0.log", "renamed.txt", "saved.pt", "written.txt"]
    done = cli("replay", "run", cwd=tmp_path)
    assert done.returncode == 0 and files() == before, done.stderr

    write(tmp_path, "old.pt", "the user's")
    done = cli("replay", "run", cwd=tmp_path)
    assert done.returncode == 1 and "a replay may not change or remove old.pt" in done.stderr
    assert files() == before | {"old.pt": b"the user's"}


def test_a_drill_fails_if_its_runs_take_different_steps(tmp_path):
    """This script's state is an empty file, which no run reads."""
    source = """
        import pathlib, torch
        torch.distributed.init_process_group()
        optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        for _ in range(1 if pathlib.Path("done").exists() else 3):
            torch.distributed.barrier()
            optimiser.step()
        pathlib.Path("done").touch()
    """
    write(tmp_path, "train.py", source)
    text = "topology: plain\njob: {script: train.py, ranks: 1}\nfaults: ['flap=nic0-sw0,step=1,duration=5us']"
    done = cli("drill", write(tmp_path, "d.yaml", text), "--workers=0", cwd=tmp_path)
    assert done.returncode == 1 and "NOT MET    steps" in done.stdout, done.stdout + done.stderr
