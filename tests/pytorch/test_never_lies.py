"""A script uses the fabric and gets the right data, or fails by name. Run by `make test-torch`."""

import os
from pathlib import Path

import pytest

from tests.support import cli

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).parent / "scripts"


def test_ranks_that_disagree_get_an_error():
    environment = os.environ | {"PYTHONOPTIMIZE": "1", "PYTHONHASHSEED": "5"}
    done = cli("torchrun", "plain", "--nproc-per-node=2", SCRIPTS / "mismatches.py", env=environment)
    assert done.returncode == 0, done.stderr


IN_A_CHILD = "a process that the script started makes a process group"


@pytest.fixture(scope="module")
def every_way(tmp_path_factory):
    folder = tmp_path_factory.mktemp("path")
    (folder / "sitecustomize.py").write_text(
        "import sys\nif '--multiprocessing-fork' in sys.argv: print('their own sitecustomize')"
    )
    environment = os.environ | {"PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}"}
    ways = "spawn", "fork", "isolated", "gloo", "rpc", "loader", "waits"
    return cli("torchrun", "plain", "--nproc-per-node=1", SCRIPTS / "bypass.py", *ways, env=environment)


@pytest.mark.parametrize(
    "told",
    [
        f"spawn: {IN_A_CHILD}",
        f"fork: {IN_A_CHILD}",
        "gloo: Mine extends ProcessGroupGloo",
        "rpc: torch.distributed.rpc would not use the fabric",
    ],
)
def test_a_way_round_the_fabric_is_refused(every_way, told):
    assert told in every_way.stdout, every_way.stdout + every_way.stderr


def test_a_child_that_skips_our_files_finds_no_transport(every_way):
    assert "exits with 1" in every_way.stdout and "unsupported gloo device" in every_way.stderr


def test_a_refusal_fails_a_job_that_would_wait_for_ever(every_way):
    assert every_way.returncode == 1 and f"ProgramError: {IN_A_CHILD}" in every_way.stderr


def test_a_refusal_fails_a_job_that_would_end_well():
    done = cli("torchrun", "plain", "--nproc-per-node=1", SCRIPTS / "bypass.py", "subprocess")
    assert done.returncode == 1 and f"ProgramError: {IN_A_CHILD}" in done.stderr, done.stderr


def test_children_that_make_no_group_still_work(every_way):
    assert "loaded [[0, 1, 2, 3]]\nloader: not refused" in every_way.stdout
    assert "their own sitecustomize" in every_way.stdout


def test_ranks_that_never_call_each_other_get_no_plain_ok():
    done = cli("torchrun", "plain", "--nproc-per-node=2", SCRIPTS / "bypass.py", "alone")
    assert "warning: nothing of 'job' crossed the fabric" in done.stderr, done.stderr
    assert "nothing was checked" in done.stdout
