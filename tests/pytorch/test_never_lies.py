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


@pytest.mark.parametrize(
    ("way", "told"),
    [
        ("spawn", "ProgramError: a process that the script started makes a process group"),
        ("fork", "ProgramError: a process that the script started makes a process group"),
        ("waits", "ProgramError: a process that the script started makes a process group"),
        ("subprocess", "ProgramError: a process that the script started makes a process group"),
        ("isolated", "unsupported gloo device"),
        ("gloo", "ProgramError: the script builds a ProcessGroupGloo itself"),
        ("rpc", "ProgramError: torch.distributed.rpc would not use the fabric"),
    ],
)
def test_a_way_round_the_fabric_fails_the_job(way, told):
    done = cli("torchrun", "plain", "--nproc-per-node=1", SCRIPTS / "bypass.py", way)
    assert done.returncode == 1 and told in done.stderr, done.stderr


def test_children_that_make_no_group_still_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif '--multiprocessing-fork' in sys.argv: print('their own sitecustomize')"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    done = cli("torchrun", "plain", "--nproc-per-node=1", SCRIPTS / "bypass.py", "loader", env=environment)
    assert done.returncode == 0, done.stderr
    assert "loaded [[0, 1, 2, 3]]" in done.stdout and "their own sitecustomize" in done.stdout


def test_ranks_that_never_call_each_other_get_no_plain_ok():
    done = cli("torchrun", "plain", "--nproc-per-node=2", SCRIPTS / "bypass.py", "alone")
    assert "warning: nothing of 'job' crossed the fabric" in done.stderr, done.stderr
    assert "nothing was checked" in done.stdout
